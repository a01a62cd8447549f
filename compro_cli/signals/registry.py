"""The registry of signals, and operations on a row that involve all of them."""

from collections.abc import Collection, Iterable
from typing import Any

import pyarrow as pa

from compro_cli.errors import ComproError
from compro_cli.features.image_features import ImageFeatures
from compro_cli.formats.manifests import LengthRanges
from compro_cli.signals.base import Signal, SignalContext, StructureSignal
from compro_cli.signals.constraints import CONSTRAINT_COLUMNS, parse_text_constraints
from compro_cli.signals.length import LengthSignal
from compro_cli.signals.regions import RegionSignal
from compro_cli.signals.request import Controls
from compro_cli.signals.tense import TenseSignal
from compro_cli.tables.cells import Row, is_blank

SIGNALS: dict[str, type[Signal[Any]]] = {signal.name: signal for signal in (LengthSignal, TenseSignal, RegionSignal)}


def create_signals(names: Collection[str], context: SignalContext) -> list[Signal[Any]]:
    unknown_names = set(names).difference(SIGNALS)
    if unknown_names:
        raise ComproError(f"this model uses the signal {unknown_names.pop()}, which this version of compro lacks")
    return [SIGNALS[name](context) for name in names]


def create_structure_signals(
    length_ranges: LengthRanges, names: Collection[str] = SIGNALS
) -> list[StructureSignal[Any]]:
    signals = create_signals(names, SignalContext(length_ranges))
    return [signal for signal in signals if isinstance(signal, StructureSignal)]


def build_control_schema(signals: Iterable[StructureSignal[Any]]) -> pa.Schema:
    """Return the schema of the columns in which a row requests a class of each of `signals`."""
    return pa.table({name: [value] for signal in signals for name, value in signal.encode_class(0).items()}).schema


def get_control_columns() -> set[str]:
    return {"image_id", *CONSTRAINT_COLUMNS}.union(
        *(signal.columns + signal.option_columns for signal in SIGNALS.values())
    )


def apply_row_defaults(row: Row, defaults: Row) -> Row:
    """Return `row` with the `defaults` of each signal and text constraint for which it has no value."""
    if not defaults:
        return row
    column_groups = [signal.columns for signal in SIGNALS.values()] + [(column,) for column in CONSTRAINT_COLUMNS]
    for columns in column_groups:
        if all(is_blank(row, column) for column in columns):
            row = {**row, **{column: defaults[column] for column in columns if column in defaults}}
    return row


def parse_controls(row: Row, image: ImageFeatures, signals: Iterable[Signal[Any]]) -> Controls:
    controls = Controls(text=parse_text_constraints(row))
    for signal in signals:
        control = signal.parse_control(row, image)
        if control is not None:
            controls = signal.replace_control(controls, control)
    return controls
