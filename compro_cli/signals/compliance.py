"""The compliance of a finished caption with its controls. `caption`, `score` and `report` all measure it here."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from compro_cli.signals.base import Signal
from compro_cli.signals.constraints import satisfies_wording
from compro_cli.signals.length import LengthSignal
from compro_cli.signals.registry import SIGNALS
from compro_cli.signals.request import Controls

WORDING_COLUMN = "wording_ok"
COMPLIANT_COLUMN = "compliant"
# The boolean columns that `compliant` combines.
CHECK_COLUMNS = (*(signal.compliance_column for signal in SIGNALS.values()), WORDING_COLUMN)
SCORE_COLUMNS = {
    **{name: type for signal in SIGNALS.values() for name, type in signal.score_columns.items()},
    WORDING_COLUMN: pa.bool_(),
    COMPLIANT_COLUMN: pa.bool_(),
}


def measure_compliance(caption: str, controls: Controls, signals: Iterable[Signal[Any]]) -> dict[str, Any]:
    """Return {score column: value} for `caption`. A column that is omitted or None cannot be measured."""
    scores: dict[str, Any] = {}
    for signal in signals:
        scores.update(signal.score_caption(signal.get_control(controls), caption))
    if controls.text.max_chars is not None:
        column = LengthSignal.compliance_column
        scores[column] = scores.get(column, True) and len(caption) <= controls.text.max_chars
    scores[WORDING_COLUMN] = satisfies_wording(controls.text, caption)
    scores[COMPLIANT_COLUMN] = is_compliant(scores)
    return scores


def is_compliant(scores: dict[str, Any]) -> bool:
    """Return whether every check in `scores` that could be measured holds."""
    return all(scores.get(column) is not False for column in CHECK_COLUMNS)
