"""A caption request: an image's features, and the controls that a row gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from compro_cli.features.image_features import ImageFeatures


@dataclass(frozen=True, slots=True)
class RegionControl:
    sets: list[list[int]]  # Each set's indices into the image's regions.
    labels: list[str] | None = None  # For scoring only. "" for a set that has no label.
    min_box_iou: float | None = None  # The lowest IoU between a requested box and its matched region.
    is_ordered: bool = True  # False until the sorting network has ordered the sets.
    permutation: list[int] | None = None  # Each set's index in the input row, if the sets were reordered.
    # Each set's `mention`, which must appear in the caption, or "" for an unnamed set. None if no set has a name.
    names: list[str] | None = None
    requires_order: bool = True  # False if the row accepts any order. Unlike `is_ordered`, sorting does not change it.
    skipped_set_count: int = 0  # The sets of the input row that are not in `sets`, because their names were skipped.

    @property
    def input_indices(self) -> list[int]:
        """Each set's index in the input row."""
        return self.permutation or list(range(len(self.sets)))

    def restore_input_order(self, values: list[str] | None) -> list[str]:
        """Return `values`, which has one entry per set, in the order of the input row, with "" for a skipped set."""
        value_by_index = dict(zip(self.input_indices, values, strict=True)) if values else {}
        return [value_by_index.get(index, "") for index in range(len(self.sets) + self.skipped_set_count)]

    def reorder_sets(self, order: list[int], is_ordered: bool = True) -> Self:
        """Return a copy whose set `i` is this control's set `order[i]`."""
        return replace(
            self,
            sets=[self.sets[index] for index in order],
            labels=self.labels and [self.labels[index] for index in order],
            names=self.names and [self.names[index] for index in order],
            is_ordered=is_ordered,
            permutation=[self.input_indices[index] for index in order],
        )


@dataclass(frozen=True, slots=True)
class LengthControl:
    min_words: int
    max_words: int
    level_index: int  # The length level in the prompt, from 0.
    has_min_words: bool = True  # False if the row gives only max_words, or the shortest level.


@dataclass(frozen=True, slots=True)
class TextConstraints:
    max_chars: int | None = None
    prefix: str = ""
    banned_words: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Controls:
    """The controls of one row. A signal that is off is None, or is absent from `categorical`."""

    regions: RegionControl | None = None
    length: LengthControl | None = None
    categorical: Mapping[str, str] = field(default_factory=dict)  # {signal name: value}, such as the tense.
    text: TextConstraints = TextConstraints()

    @property
    def region_sets(self) -> list[list[int]]:
        return self.regions.sets if self.regions else []

    @property
    def required_names(self) -> list[str]:
        """The names that the caption must contain, in the order of the region sets."""
        return [name for name in self.regions.names or () if name] if self.regions else []


@dataclass(frozen=True, slots=True)
class CaptionRequest:
    image: ImageFeatures
    controls: Controls
    # The regions that the prompt includes only if a set has them, because they were stored for some row's request.
    private_region_indices: frozenset[int] = frozenset()
