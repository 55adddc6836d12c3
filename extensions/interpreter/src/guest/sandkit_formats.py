"""Runs in either kind of Python kernel, and adds formats that a program can read: tables, charts' data and JSON."""

from __future__ import annotations

import contextlib
import importlib
import math
import re
import sys
from collections.abc import Iterator
from typing import Any

TABLE = "application/vnd.sandkit.table+json"
CHART = "application/vnd.e2b.chart+json"
JSON = "application/json"
# Showing a value must stay quick, however large the value is.
MAX_VALUES = 200_000


def to_json(value: Any, budget: Iterator[int], *, is_strict: bool) -> Any:
    """Raises `StopIteration` past the budget. A value that JSON lacks becomes text, or `TypeError` if `is_strict`."""
    next(budget)
    if isinstance(value, dict):
        return {str(key): to_json(item, budget, is_strict=is_strict) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_json(item, budget, is_strict=is_strict) for item in value]
    if value is None or isinstance(value, (str, bool)):
        return value
    if isinstance(value, int):
        return value if -(2**63) <= value < 2**64 else str(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None if math.isnan(value) else str(value)
    if type(value).__name__ in ("NaTType", "NAType"):
        return None
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if type(value).__module__ == "numpy" and value.size <= MAX_VALUES:
        return to_json(value.tolist(), budget, is_strict=is_strict)
    if is_strict:
        raise TypeError(type(value))
    return str(value)


def table_of(value: Any) -> Any:
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(value, pandas.DataFrame):
        return None
    head = value.head(MAX_VALUES // (len(value.columns) + 1))
    table = {
        "columns": [str(name) for name in value.columns],
        "index": list(head.index),
        "rows": list(head.itertuples(index=False, name=None)),
        "total_rows": len(value),
    }
    # The budget leaves room for cells that hold lists.
    return to_json(table, iter(range(4 * MAX_VALUES)), is_strict=False)


def chart_of(value: Any) -> Any:
    figures = sys.modules.get("matplotlib.figure")
    if figures is None or not isinstance(value, figures.Figure):
        return None
    chart = importlib.import_module("e2b_charts").chart_figure_to_dict(value)
    return to_json(chart, iter(range(MAX_VALUES)), is_strict=False)


def json_of(value: Any) -> Any:
    return to_json(value, iter(range(MAX_VALUES)), is_strict=True) if isinstance(value, (list, dict)) else None


def structured_formats(value: Any) -> dict[str, Any]:
    formats = {}
    for mime_type, convert in [(TABLE, table_of), (CHART, chart_of), (JSON, json_of)]:
        # Each format is an extra, which a missing package or an odd value only leaves out.
        with contextlib.suppress(Exception):
            if (converted := convert(value)) is not None:
                formats[mime_type] = converted
    return formats


def install_in_ipython() -> None:
    shell = sys.modules["IPython"].get_ipython()
    own_format = shell.display_formatter.format

    def format_with_extras(value: Any, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        formats, metadata = own_format(value, *args, **kwargs)
        # An object that has displayed itself has no formats.
        return {**structured_formats(value), **formats} if formats else formats, metadata

    def print_page(_shell: object, data: Any, *_: object, **__: object) -> None:
        print(re.sub(r"\x1b\[[0-9;]*m", "", data["text/plain"] if isinstance(data, dict) else data))

    shell.display_formatter.format = format_with_extras
    # Without this, the answer to `name?` is meant for a pager, and is not published.
    shell.set_hook("show_in_pager", print_page, 10)
