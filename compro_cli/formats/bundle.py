"""A bundle: the directory of ONNX graphs and metadata that captioning needs."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer

from compro_cli.errors import ComproError
from compro_cli.features.adapter import Adapter
from compro_cli.features.statistics import FeatureStatistics
from compro_cli.formats.manifests import ADAPTER_FILE, BundleManifest, ModelConfig, Precision
from compro_cli.text.word_tokenizer import WordTokenizer

_TOKENS_FILE = "tokens.json"
_VOCABULARY_FILE = "vocabulary.json"
_STATISTICS_FILE = "statistics.safetensors"
_MEAN_KEY = "mean"
_STD_KEY = "std"


@dataclass(frozen=True, slots=True)
class Bundle:
    directory: Path
    manifest: BundleManifest

    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls(directory, BundleManifest.load(directory))

    @property
    def config(self) -> ModelConfig:
        return self.manifest.checkpoint.config

    @property
    def has_full_tokenizer(self) -> bool:
        """Whether the decoder can read and score any text. In format 1, it knows only the model's vocabulary."""
        return self.manifest.format >= 2

    @property
    def tokenizer_path(self) -> Path:
        return self.directory / "tokenizer.json"

    @property
    def token_embeddings_path(self) -> Path:
        """GPT-2's token embeddings, which all graphs share as an input."""
        return self.directory / "embeddings.npy"

    @property
    def sorter_graph_path(self) -> Path:
        return self.directory / "sorter.onnx"

    def get_prompt_graph_path(self, precision: Precision) -> Path:
        """Return the prompt network's graph for `precision`. Format 1 has none in fp16."""
        is_missing = precision is Precision.FP16 and self.manifest.format == 1
        return self.directory / f"prompt-{Precision.FP32 if is_missing else precision}.onnx"

    def get_decoder_graph_path(self, precision: Precision) -> Path:
        return self.directory / f"gpt2-{precision}.onnx"

    def get_prefill_graph_path(self, precision: Precision) -> Path:
        """Return the graph that runs the prefill, which is the decoder's except in fp16 of format 2."""
        is_separate = precision is Precision.FP16 and self.manifest.format >= 2
        return self.directory / "prefill-fp16.onnx" if is_separate else self.get_decoder_graph_path(precision)

    def get_cache_gather_graph_path(self, precision: Precision) -> Path:
        return self.directory / f"regroup-{precision}.onnx"

    def require_precision(self, precision: Precision) -> None:
        """Raise ComproError unless the bundle has the graphs of `precision`."""
        if precision not in self.manifest.precisions:
            raise ComproError(
                f"{self.directory} has no {precision} graphs, only {', '.join(self.manifest.precisions)}; choose one "
                f"with --precision, or export its checkpoint again with --precision {precision}"
            )

    def load_tokens(self) -> list[str]:
        """Return the text of each token id. The bytes of a partial character are surrogate escapes."""
        return json.loads((self.directory / _TOKENS_FILE).read_bytes())

    def save_tokens(self, tokens: list[str]) -> None:
        (self.directory / _TOKENS_FILE).write_text(json.dumps(tokens), encoding="utf-8")

    def load_tokenizer(self) -> WordTokenizer | None:
        return WordTokenizer(Tokenizer.from_file(str(self.tokenizer_path))) if self.has_full_tokenizer else None

    def load_vocabulary(self) -> np.ndarray:
        """Return the ids of the tokens that the decoder's head predicts. EOS is the last."""
        if not self.has_full_tokenizer:
            return np.arange(len(self.load_tokens()))
        return np.array(json.loads((self.directory / _VOCABULARY_FILE).read_bytes()))

    def save_vocabulary(self, token_ids: list[int]) -> None:
        (self.directory / _VOCABULARY_FILE).write_text(json.dumps(token_ids), encoding="utf-8")

    def load_statistics(self) -> FeatureStatistics:
        """Return the statistics of the features that the model was trained on."""
        arrays = safetensors.numpy.load_file(self.directory / _STATISTICS_FILE)
        return FeatureStatistics(arrays[_MEAN_KEY], arrays[_STD_KEY])

    def save_statistics(self, statistics: FeatureStatistics) -> None:
        arrays = {_MEAN_KEY: statistics.mean, _STD_KEY: statistics.std}
        (self.directory / _STATISTICS_FILE).write_bytes(safetensors.numpy.save(arrays))

    def load_adapter(self) -> Adapter | None:
        return Adapter.load(self.directory / ADAPTER_FILE) if self.manifest.checkpoint.adapted else None
