"""The text that the report shows beside the result of each compliance check."""

from compro_cli.signals.region_scores import RegionCompliance
from compro_cli.signals.registry import SIGNALS
from compro_cli.tables.cells import Row, get_cell, is_blank

_CONSTRAINT_COLUMNS_BY_CHECK = {"length": ("max_chars",), "wording": ("prefix", "banned_words")}


def describe_control(cells: Row, check_name: str) -> str:
    """Format the values that `cells` has for one check, such as "level 2" or "min words 5; max words 9"."""
    signal_columns = SIGNALS[check_name].columns if check_name in SIGNALS else ()
    descriptions = []
    for column in (*signal_columns, *_CONSTRAINT_COLUMNS_BY_CHECK.get(check_name, ())):
        if not is_blank(cells, column):
            value = get_cell(cells, column)
            text = ", ".join(map(str, value)) if isinstance(value, list) else str(value).removesuffix(".0")
            label = column.removeprefix(check_name).replace("_", " ")
            descriptions.append(f"{label} {text}".strip())
    return "; ".join(descriptions)


def describe_regions(compliance: RegionCompliance) -> str:
    """Format the count of named sets, such as "1 of 2 named" or "2 of 2 named, out of order"."""
    results = [is_named for is_named in compliance.regions_named if is_named is not None]
    suffix = ", out of order" if all(results) and not compliance.regions_ok else ""
    return f"{sum(results)} of {len(results)} named{suffix}"
