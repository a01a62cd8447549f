"""The length signal: the caption's word count."""

from dataclasses import replace
from typing import Any, ClassVar

import pyarrow as pa

from compro_cli.errors import RowError
from compro_cli.signals.base import StructureSignal
from compro_cli.signals.request import Controls, LengthControl
from compro_cli.tables.cells import Row, parse_integer_cell
from compro_cli.text.words import MAX_WORDS, count_words

_OPEN_RANGE_WORDS = 5  # Without max_words, the prompt targets this many words above min_words, not the longest level.


class LengthSignal(StructureSignal[LengthControl]):
    name = "length"
    metric = "lp"
    columns = ("length_level", "min_words", "max_words")
    compliance_column = "length_ok"
    score_columns: ClassVar = {compliance_column: pa.bool_()}

    @property
    def class_count(self) -> int:
        return len(self.context.length_ranges)

    def parse_row(self, row: Row) -> LengthControl | None:
        level = parse_integer_cell(row, "length_level", 1, self.class_count)
        min_words = parse_integer_cell(row, "min_words", 0, MAX_WORDS)
        max_words = parse_integer_cell(row, "max_words", 1, MAX_WORDS)
        if min_words is None and max_words is None:
            if level is None:
                return None
            min_words, max_words = self.context.length_ranges[level - 1]
            return LengthControl(min_words, max_words, level - 1, has_min_words=min_words > 1)
        if level is not None:
            raise RowError("give either length_level or min_words and max_words, not both")
        has_min_words = bool(min_words)
        min_words = min_words or 1
        if max_words is not None and min_words > max_words:
            raise RowError(f"min_words is {min_words}, which is above max_words, {max_words}")
        level_index = self._find_closest_level(min_words, max_words or min_words + _OPEN_RANGE_WORDS)
        return LengthControl(min_words, max_words or MAX_WORDS, level_index, has_min_words)

    def _find_closest_level(self, min_words: int, max_words: int) -> int:
        """Return the level with the largest fraction inside the range. Ties go to the nearest midpoint."""

        def compute_distance(level_index: int) -> tuple[float, int]:
            level_min, level_max = self.context.length_ranges[level_index]
            overlap = max(0, min(max_words, level_max) - max(min_words, level_min) + 1)
            return -overlap / (level_max - level_min + 1), abs(level_min + level_max - min_words - max_words)

        return min(range(self.class_count), key=compute_distance)

    def get_control(self, controls: Controls) -> LengthControl | None:
        return controls.length

    def replace_control(self, controls: Controls, control: LengthControl | None) -> Controls:
        return replace(controls, length=control)

    def get_class_index(self, control: LengthControl) -> int:
        return control.level_index

    def encode_class(self, class_index: int) -> dict[str, Any]:
        return {"length_level": class_index + 1}

    def infer_control(self, reference: str) -> dict[str, Any]:
        word_count = count_words(reference)
        for level_index, (min_words, max_words) in enumerate(self.context.length_ranges):
            if min_words <= word_count <= max_words:
                return self.encode_class(level_index)
        return {"length_level": None}

    def score_caption(self, control: LengthControl | None, caption: str) -> dict[str, Any]:
        if control is None:
            return {}
        return {self.compliance_column: control.min_words <= count_words(caption) <= control.max_words}
