"""Writes a bundle: the files that all precisions share, and then the graphs of each precision."""

import gc
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import onnx_ir as ir
import torch
from tokenizers import Tokenizer
from transformers import GPT2Model
from transformers.convert_slow_tokenizer import bytes_to_unicode

from compro_cli.features.adapter import Adapter
from compro_cli.formats.bundle import Bundle
from compro_cli.formats.manifests import ADAPTER_FILE, BundleManifest, Precision, hash_checkpoint
from compro_cli.models.checkpoint import Checkpoint
from compro_cli.models.gpt2 import load_gpt2, load_tokenizer
from compro_cli.onnx_graphs.builder import save_graph
from compro_cli.onnx_graphs.quantization import quantize_matmuls_
from compro_cli.storage.staging import open_staging_directory, write_atomically
from compro_cli.storage.write_errors import translate_write_errors

from .cuda_graphs import DecodeStepBuilder, PrefillBuilder
from .gpt2_graph import DecoderBuilder, HeadWeights, build_cache_gather_graph
from .prompt_graph import build_prompt_graph, build_sorter_graph
from .smoothing import smooth_activations_
from .verification import ReferenceOutputs, build_example_inputs, compute_reference_outputs, verify_graphs

_EXAMPLE_SET_COUNTS = (1, 4, 0)
_VERIFIED_SET_COUNTS = (0, 1, 2, 4)


@dataclass(frozen=True, slots=True)
class BundleExporter:
    checkpoint: Checkpoint
    checkpoint_hash: str
    # Each precision loads GPT-2 anew, because int8 rescales it in place, and verification needs its memory.
    load_gpt2: Callable[[], GPT2Model]
    tokenizer: Tokenizer
    adapter: Adapter | None = None

    @classmethod
    def from_checkpoint(cls, directory: Path) -> Self:
        checkpoint = Checkpoint.load(directory)
        size = checkpoint.manifest.config.size
        adapter = Adapter.load(directory / ADAPTER_FILE) if checkpoint.manifest.adapted else None
        tokenizer = load_tokenizer(size).backend_tokenizer
        return cls(checkpoint, hash_checkpoint(directory), partial(load_gpt2, size), tokenizer, adapter)

    def write_bundle(self, output_directory: Path, precisions: Iterable[Precision], overwrite: bool = False) -> None:
        """Export a bundle, and commit it to `output_directory` if each of `precisions` matches torch."""
        checkpoint = self.checkpoint
        with open_staging_directory(output_directory, overwrite=overwrite) as staging:
            staging.output_path.mkdir()
            manifest = BundleManifest(
                checkpoint=checkpoint.manifest, checkpoint_hash=self.checkpoint_hash, precisions=()
            )
            bundle = Bundle(staging.output_path, manifest)
            np.save(bundle.token_embeddings_path, self.load_gpt2().wte.weight.numpy())
            if checkpoint.network.sorter:
                example = build_example_inputs(checkpoint, _EXAMPLE_SET_COUNTS).to_sorter_inputs()
                save_graph(build_sorter_graph(checkpoint.network, example), bundle.sorter_graph_path)
            self.tokenizer.save(str(bundle.tokenizer_path), pretty=False)
            bundle.save_tokens(list_token_texts(self.tokenizer))
            bundle.save_vocabulary(checkpoint.vocabulary.tolist())
            bundle.save_statistics(checkpoint.statistics)
            if self.adapter:
                self.adapter.save(bundle.directory / ADAPTER_FILE)
            manifest.save(bundle.directory)
            for precision in precisions:
                self.add_precision(bundle.directory, precision)

    def add_precision(self, bundle_directory: Path, precision: Precision) -> None:
        """Write the graphs of `precision` into a bundle, and list them in its manifest if they match torch."""
        bundle = Bundle.load(bundle_directory)
        manifest = bundle.manifest.model_copy(update={"precisions": (*bundle.manifest.precisions, precision)})
        with translate_write_errors(bundle_directory):
            expected = self._write_graphs(bundle, precision)
            gc.collect()  # The graphs' reference cycles hold GPT-2's weights.
            verify_graphs(replace(bundle, manifest=manifest), precision, expected)
            write_atomically(bundle_directory / manifest.FILE, manifest.to_json().encode())

    @torch.no_grad()
    def _write_graphs(self, bundle: Bundle, precision: Precision) -> ReferenceOutputs:
        """Write the graphs of `precision`, and return the outputs that they must reproduce."""
        checkpoint = self.checkpoint
        gpt2 = self.load_gpt2()
        expected = compute_reference_outputs(checkpoint, gpt2, _VERIFIED_SET_COUNTS)
        weights = HeadWeights.from_checkpoint(checkpoint, gpt2)
        example = build_example_inputs(checkpoint, _EXAMPLE_SET_COUNTS)
        dtype = torch.float16 if precision is Precision.FP16 else torch.float32
        prompt_graph = build_prompt_graph(checkpoint.network, example, gpt2.wte.weight, dtype)
        if precision is Precision.FP16:
            decoder_graph = DecodeStepBuilder(gpt2, weights).build_graph()
            save_graph(PrefillBuilder(gpt2, weights).build_graph(), bundle.get_prefill_graph_path(precision))
        elif precision is Precision.INT8:
            smooth_activations_(gpt2, weights.list_state_readers(), expected.input_embeds)
            decoder_graph = DecoderBuilder(gpt2, weights).build_graph()
            quantize_matmuls_(decoder_graph)
            quantize_matmuls_(prompt_graph)
        else:
            decoder_graph = DecoderBuilder(gpt2, weights).build_graph()
        save_graph(decoder_graph, bundle.get_decoder_graph_path(precision))
        save_graph(prompt_graph, bundle.get_prompt_graph_path(precision))
        # On CUDA, each run costs a synchronization. On the CPU, copying one tensor at a time saves memory.
        tensor_count = 2 * len(gpt2.h) if precision is Precision.FP16 else 1
        gather_graph = build_cache_gather_graph(gpt2.config.n_embd, tensor_count, precision)
        ir.save(gather_graph, bundle.get_cache_gather_graph_path(precision))
        return expected


def list_token_texts(tokenizer: Tokenizer) -> list[str]:
    """Return the text of each token id of a byte-level `tokenizer`, with surrogate escapes for partial characters."""
    byte_by_symbol = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
    tokens = [str(tokenizer.id_to_token(token_id)) for token_id in range(tokenizer.get_vocab_size())]
    return [bytes(map(byte_by_symbol.__getitem__, token)).decode(errors="surrogateescape") for token in tokens]
