"""A base class for the per-row state of a batch."""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np


@dataclass(slots=True)
class RowArrays:
    """A dataclass in which the first axis of every array is the batch's rows."""

    def select_rows(self, row_indices: np.ndarray | tuple[np.ndarray, ...]) -> Self:
        """Return a copy with every array, including those of nested RowArrays, indexed by `row_indices`."""
        selected = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, np.ndarray):
                selected[field.name] = value[row_indices]
            elif isinstance(value, RowArrays):
                selected[field.name] = value.select_rows(row_indices)
        return replace(self, **selected)

    def select_beams(self, beam_indices: np.ndarray) -> Self:
        """Return a copy with each row's beams `beam_indices[row]`. The second axis of every array must be the beams."""
        return self.select_rows((np.arange(len(beam_indices))[:, None], beam_indices))
