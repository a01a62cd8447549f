"""The base classes of signals."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, TypeVar

import pyarrow as pa

from compro_cli.errors import RowError
from compro_cli.features.image_features import ImageFeatures
from compro_cli.formats.manifests import LENGTH_LEVELS, LengthRanges
from compro_cli.signals.region_options import RegionOptions
from compro_cli.signals.request import Controls
from compro_cli.tables.cells import Row, get_cell
from compro_cli.text.vectors import WordVectors

Control = TypeVar("Control")


@dataclass(frozen=True, slots=True)
class SignalContext:
    length_ranges: LengthRanges = LENGTH_LEVELS["flickr"].ranges
    word_vectors: WordVectors | None = None  # None selects the packaged vectors.
    has_sorter: bool = True
    region_options: RegionOptions = field(default_factory=RegionOptions)


class Signal(ABC, Generic[Control]):
    name: ClassVar[str]
    columns: ClassVar[tuple[str, ...]]  # A value in any of these input columns turns the signal on.
    option_columns: ClassVar[tuple[str, ...]] = ()  # Input columns that only modify the control.
    score_columns: ClassVar[dict[str, pa.DataType]]  # The output columns that it writes.
    compliance_column: ClassVar[str]  # The one of `score_columns` that is true if the caption complies.

    def __init__(self, context: SignalContext) -> None:
        self.context = context

    @abstractmethod
    def parse_control(self, row: Row, image: ImageFeatures) -> Control | None:
        """Return the control that `row` gives for `image`, or None if the signal is off. Raise RowError if invalid."""

    @abstractmethod
    def get_control(self, controls: Controls) -> Control | None:
        """Return this signal's part of `controls`."""

    @abstractmethod
    def replace_control(self, controls: Controls, control: Control | None) -> Controls:
        """Return a copy of `controls` in which this signal's part is `control`."""

    @abstractmethod
    def score_caption(self, control: Control | None, caption: str) -> dict[str, Any]:
        """Return {score column: value}, measured from the text of `caption`. Omitted columns are null."""


class StructureSignal(Signal[Control]):
    """A signal that selects one of `class_count` learned sub-prompts."""

    metric: ClassVar[str | None] = None  # The papers' name for the percentage of compliant captions.

    def parse_control(self, row: Row, image: ImageFeatures) -> Control | None:
        return self.parse_row(row)

    @abstractmethod
    def parse_row(self, row: Row) -> Control | None:
        """Like `parse_control`, without the image, which no structure signal needs."""

    @property
    @abstractmethod
    def class_count(self) -> int: ...

    @abstractmethod
    def get_class_index(self, control: Control) -> int: ...

    @abstractmethod
    def encode_class(self, class_index: int) -> dict[str, Any]:
        """Return the cells of a row that requests `class_index`."""

    @abstractmethod
    def infer_control(self, reference: str) -> dict[str, Any]:
        """Return the cells of a row that requests the class of the caption `reference`."""


class CategoricalSignal(StructureSignal[str]):
    """A signal whose column, named like the signal, holds one of `values`.

    A subclass defines `name`, `values` and `classify_caption`.
    """

    values: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        cls.columns = (cls.name,)
        cls.compliance_column = f"{cls.name}_ok"
        cls.score_columns = {f"{cls.name}_found": pa.string(), cls.compliance_column: pa.bool_()}

    @abstractmethod
    def classify_caption(self, caption: str) -> str:
        """Return the one of `values` that `caption` has. This labels training references and scores output."""

    def parse_row(self, row: Row) -> str | None:
        cell = get_cell(row, self.name)
        if cell is None:
            return None
        for value in self.values:
            if value == cell or _normalize_value(value) == _normalize_value(cell):
                return value
        raise RowError(f"{self.name} is {cell!r}; expected one of {', '.join(map(repr, self.values))}")

    def get_control(self, controls: Controls) -> str | None:
        return controls.categorical.get(self.name)

    def replace_control(self, controls: Controls, control: str | None) -> Controls:
        values = {**controls.categorical, self.name: control}
        return replace(controls, categorical={name: value for name, value in values.items() if value is not None})

    @property
    def class_count(self) -> int:
        return len(self.values)

    def get_class_index(self, control: str) -> int:
        return self.values.index(control)

    def encode_class(self, class_index: int) -> dict[str, Any]:
        return {self.name: self.values[class_index]}

    def infer_control(self, reference: str) -> dict[str, Any]:
        return {self.name: self.classify_caption(reference)}

    def score_caption(self, control: str | None, caption: str) -> dict[str, Any]:
        actual = self.classify_caption(caption)
        return {f"{self.name}_found": actual, self.compliance_column: None if control is None else actual == control}


def _normalize_value(value: object) -> str:
    return "".join(filter(str.isalnum, str(value).lower()))
