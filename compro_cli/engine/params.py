"""The options of the engine and of decoding. Each class validates its fields, for both the command and the API."""

from dataclasses import dataclass
from enum import StrEnum
from numbers import Real
from typing import NamedTuple

from compro_cli.devices import CPU, Device, parse_device
from compro_cli.errors import OptionError
from compro_cli.formats.manifests import Precision
from compro_cli.options import parse_choice, validate_integer

MAX_BEAMS = 32
_DEFAULT_BATCH_SIZES = {"cpu": 32, "cuda": 1024}


class LengthRule(StrEnum):
    WINDOW = "window"
    PAPER = "paper"
    OFF = "off"


@dataclass(frozen=True, slots=True)
class Search:
    """The options of beam search.

    Attributes:
        beams: The number of beams per caption.
        length_rule: How the requested length constrains decoding; a LengthRule or its name.
        decay: The per-word factor of the EOS probability. None selects the model's default.
        no_repeat: The size of the token n-grams that may not repeat. 0 disables every repetition rule.
        num_captions: The number of distinct captions per row, best first.
        enforce: Whether a row whose captions miss a name, the tense or a text constraint is searched again.
    """

    beams: int = 5
    length_rule: LengthRule = LengthRule.WINDOW
    decay: float | None = None
    no_repeat: int = 4
    num_captions: int = 1
    enforce: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "length_rule", parse_choice("length_rule", self.length_rule, LengthRule))
        validate_integer("beams", self.beams, 1, MAX_BEAMS)
        validate_integer("num_captions", self.num_captions, 1, MAX_BEAMS)
        validate_integer("no_repeat", self.no_repeat, 0)
        if self.decay is not None and not (isinstance(self.decay, Real) and 0 < self.decay <= 1):
            raise OptionError(f"decay is {self.decay!r}; expected a number above 0 and at most 1")


class SearchRound(NamedTuple):
    beam_count: int
    top_k: int  # The candidate tokens per beam.
    is_constrained: bool


def plan_search_rounds(search_params: Search) -> list[SearchRound]:
    """Return the searches of a row, in order. Each runs only for the rows that the earlier ones did not satisfy."""
    beam_count = max(search_params.beams, search_params.num_captions)
    # Two more candidates replace those that the repetition rules remove.
    first_round = SearchRound(beam_count, beam_count + (2 if search_params.no_repeat else 0), False)
    if not search_params.enforce:
        return [first_round]
    # Constraints divide the beams between banks, and reject many candidates.
    return [first_round, SearchRound(beam_count + 3, 48, True), SearchRound(beam_count + 15, 400, True)]


@dataclass(frozen=True, slots=True)
class EngineConfig:
    """The options of the engine. A field that is None gets a default that suits the device."""

    device: Device | None = None  # None selects CUDA if it is usable, and otherwise the CPU.
    precision: Precision | None = None
    batch_size: int | None = None  # None also lets the scheduler shrink a batch to fit the memory.
    thread_count: int | None = None

    def __post_init__(self) -> None:
        if self.batch_size is not None:
            validate_integer("batch_size", self.batch_size, 1)
        if self.precision is Precision.INT8 and self.device not in (None, CPU):
            raise OptionError(f"precision is int8, which runs only on the CPU; on {self.device}, use fp16")

    @classmethod
    def from_options(
        cls, device: str = "auto", precision: str | None = None, batch_size: int | None = None
    ) -> "EngineConfig":
        """Parse the `--device`, `--precision` and `--batch-size` options, or the API's arguments of those names."""
        parsed_precision = None if precision in (None, "auto") else parse_choice("precision", precision, Precision)
        return cls(parse_device(device), parsed_precision, batch_size)

    @property
    def allows_cuda(self) -> bool:
        return self.device != CPU and self.precision is not Precision.INT8

    def resolve_precision(self, device: Device) -> Precision:
        return self.precision or (Precision.FP32 if device == CPU else Precision.FP16)

    def resolve_batch_size(self, device: Device) -> int:
        return self.batch_size or _DEFAULT_BATCH_SIZES[device.type]
