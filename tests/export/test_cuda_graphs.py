import onnx
import pytest

from compro_cli.bundle_cache import load_bundle
from compro_cli.formats.manifests import Precision

# Each has a CUDA kernel for these graphs' opsets and types, according to onnxruntime 1.32's OperatorKernels.md.
CUDA_OPERATORS = """
    Add And Attention Cast Clip Concat ConstantOfShape Div Equal Expand FastGelu Gather Gelu Greater GreaterOrEqual
    LayerNormalization Less LogSoftmax MatMul Max Min Mul Not Or Pad Range ReduceMax ReduceMin ReduceSum Reshape Shape
    SkipLayerNormalization Slice Sqrt Squeeze Sub TensorScatter TopK Transpose Unsqueeze Where
"""


@pytest.mark.slow
def test_fp16_graphs_have_only_cuda_operators(starter_bundle):
    bundle = load_bundle("base")
    bundle.require_precision(Precision.FP16)
    paths = [*bundle.directory.glob("*-fp16.onnx"), bundle.sorter_graph_path]
    assert len(paths) == 5
    operators = {node.op_type for path in paths for node in onnx.load(path, load_external_data=False).graph.node}
    assert operators <= set(CUDA_OPERATORS.split())
