"""Checks of a job's features, signals and columns against its model."""

from collections.abc import Collection
from typing import Any

from compro_cli.assets import BOTTOM_UP_ADAPTER
from compro_cli.errors import ComproError, OptionError, RowError
from compro_cli.features.adapter import Adapter
from compro_cli.features.image_features import ImageFeatures
from compro_cli.features.statistics import FeatureSignature, FeatureStatistics
from compro_cli.features.store import FeatureStore
from compro_cli.formats.bundle import Bundle
from compro_cli.formats.manifests import ModelConfig
from compro_cli.progress import log
from compro_cli.signals.base import SignalContext
from compro_cli.signals.column_hints import warn_about_misnamed_columns
from compro_cli.signals.constraints import parse_text_constraints
from compro_cli.signals.registry import SIGNALS, create_structure_signals, get_control_columns
from compro_cli.tables.cells import Row, parse_text_list_cell
from compro_cli.tables.chunk import normalize_column_name


def select_adapter(features: FeatureStore, sample: list[ImageFeatures], bundle: Bundle) -> Adapter | None:
    """Return the adapter that `features` need, judged from `sample`, or None if they are the model's own kind.

    Raise ComproError for features of an unknown kind, which would give incorrect captions without any error.
    """
    if bundle.config.use_geometry and all(image.boxes is None for image in sample):
        log.warning("%s has no boxes, so the model gets no region positions", features.path)
    actual = FeatureSignature(features.extractor, FeatureStatistics.from_images(sample))
    adapter = bundle.load_adapter()
    if adapter and not actual.describe_mismatch(adapter.source_signature):
        return adapter
    extractor = bundle.manifest.checkpoint.extractor
    mismatch = actual.describe_mismatch(FeatureSignature(extractor, bundle.load_statistics()))
    if not mismatch:
        return None

    adapter = Adapter.load(BOTTOM_UP_ADAPTER)
    is_adaptable = adapter.target_extractor == extractor
    if is_adaptable and not actual.describe_mismatch(adapter.source_signature):
        log.warning("these look like bottom-up features, so they go through the packaged adapter, with lower accuracy")
        return adapter
    remedy = f"Adapt it with `compro adapt {features.path} IMAGES -o DIR`, or train" if is_adaptable else "Train"
    raise ComproError(
        f"the features in {features.path} {mismatch}. {remedy} "
        f"a model with `compro train {features.path} CONTROLS --val CONTROLS -o DIR`"
    )


def parse_row_defaults(**cells: Any) -> Row:
    """Return the `cells` that are not None. An invalid one is an OptionError, rather than an error in every row."""
    row_defaults = {column: value for column, value in cells.items() if value is not None}
    try:
        parse_text_list_cell(row_defaults, "mention")
        parse_text_constraints(row_defaults)
        for signal in create_structure_signals(SignalContext().length_ranges):
            signal.parse_row(row_defaults)
    except RowError as error:
        raise OptionError(str(error)) from error
    return row_defaults


def select_signals(requested: tuple[str, ...] | None, row_defaults: Row, config: ModelConfig) -> tuple[str, ...]:
    """Return the `requested` signals, or all of the model's if None. Raise ComproError if they do not suit it."""
    signals = config.signals if requested is None else requested
    available = ", ".join(config.signals) or "none"
    unknown_signals = set(signals).difference(config.signals)
    if unknown_signals:
        raise ComproError(f"this model was not trained with {unknown_signals.pop()}; its signals are: {available}")
    if not config.optional_signals and set(signals) != set(config.signals):
        raise ComproError(f"this model needs all of its signals: {available}")
    for name, signal in SIGNALS.items():
        columns = set(signal.columns).intersection(row_defaults)
        if columns and name not in signals:
            raise ComproError(f"--{columns.pop().replace('_', '-')} would have no effect, as {name} is not in use")
    return signals


def warn_about_unused_columns(column_names: Collection[str], config: ModelConfig) -> None:
    """Log a warning for each of `column_names` that is a control that the model lacks, or resembles a control."""
    untrained_signal_by_column = {
        column: name for name, signal in SIGNALS.items() if name not in config.signals for column in signal.columns
    }
    for name in column_names:
        column = normalize_column_name(name)
        if column in untrained_signal_by_column:
            signal_name = untrained_signal_by_column[column]
            log.warning("the column %s has no effect: this model was not trained with %s", name, signal_name)
    warn_about_misnamed_columns(column_names, get_control_columns())
