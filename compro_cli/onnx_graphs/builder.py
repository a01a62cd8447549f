"""Builds ONNX graphs operator by operator."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxscript

from compro_cli.formats.manifests import Precision

FLOAT = ir.DataType.FLOAT
INT64 = ir.DataType.INT64
BOOL = ir.DataType.BOOL

Shape = list[int | str]


class GraphBuilder:
    def __init__(self, precision: Precision, opset: int) -> None:
        """Start a graph in the dtype of `precision`. That of int8 is float32, until `quantize_matmuls_` has run."""
        graph = ir.Graph([], [], nodes=[], name="graph", opset_imports={"": opset, "com.microsoft": 1})
        self._builder = onnxscript.GraphBuilder(graph)
        self._inputs: dict[str, ir.Value] = {}
        self.op: Any = self._builder.op
        self.contrib_op: Any = self._builder.opset("com.microsoft", 1)
        self.dtype = ir.DataType.FLOAT16 if precision is Precision.FP16 else FLOAT

    def add_input(self, name: str, dtype: ir.DataType, shape: Shape) -> ir.Value:
        """Return the input `name`, which the first call adds. A graph therefore has only the inputs that it uses."""
        if name not in self._inputs:
            self._inputs[name] = self._builder.input(str(name), dtype, shape)
        return self._inputs[name]

    def add_output(self, name: str, value: ir.Value, dtype: ir.DataType, shape: Shape | None = None) -> None:
        value.dtype = dtype
        if shape:
            value.shape = ir.Shape(shape)
        self._builder.add_output(value, str(name))

    def add_float_output(self, name: str, value: ir.Value, shape: Shape | None = None) -> None:
        self.add_output(name, self.op.Cast(value, to=FLOAT), FLOAT, shape)

    def add_constant(self, value: Any, dtype: Any = None) -> ir.Value:
        """Add `value`, which is anything that numpy converts to an array."""
        name = f"constant_{len(self._builder.graph.initializers)}"
        return self._builder.initializer(ir.tensor(np.asarray(value, dtype, order="C"), name=name))

    def add_weight(self, value: Any) -> ir.Value:
        return self.add_constant(value, self.dtype.numpy())

    def apply_matrix(self, inputs: ir.Value, matrix: Any, bias: Any = None) -> ir.Value:
        """Multiply `inputs` by `matrix`, shape (input_size, output_size), and add `bias`."""
        product = self.op.MatMul(inputs, self.add_weight(matrix))
        return product if bias is None else self.op.Add(product, self.add_weight(bias))

    def build_model(self) -> ir.Model:
        return ir.Model(self._builder.graph, ir_version=11, producer_name="compro")


def save_graph(model: ir.Model, path: Path) -> None:
    data_path = path.with_name(f"{path.name}.data")  # A protobuf is limited to 2 GB.
    data_path.unlink(missing_ok=True)  # A running job may have mapped the old file.
    ir.save(model, path, external_data=data_path.name)
