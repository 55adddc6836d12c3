"""How either kind of Python kernel shows things: printed text, figures, and the formats that a program can read."""

from __future__ import annotations

import base64
import contextlib
import importlib
import io
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

TABLE = "application/vnd.sandkit.table+json"
CHART = "application/vnd.e2b.chart+json"
JSON = "application/json"
# Showing a value must stay quick, however large the value is.
MAX_VALUES = 200_000
# A table may have more, for cells that hold lists.
MAX_NESTED_VALUES = 4 * MAX_VALUES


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
    if hasattr(value, "isoformat") and not isinstance(value, type):
        return value.isoformat()
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        if value.size > MAX_NESTED_VALUES:
            raise StopIteration
        return to_json(value.tolist(), budget, is_strict=is_strict)
    if is_strict:
        raise TypeError(type(value))
    return str(value)


def table_of(value: Any) -> Any:
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(value, pandas.DataFrame):
        return None
    head = value.head(MAX_VALUES // (len(value.columns) + 1))
    budget = iter(range(MAX_NESTED_VALUES))
    # Each starts with its label in the index. The first row that does not fit, or that holds itself, ends the table.
    rows = []
    with contextlib.suppress(StopIteration, RecursionError):
        for row in head.itertuples(name=None):
            rows.append(to_json(row, budget, is_strict=False))
    return {
        "columns": [str(name) for name in value.columns],
        "index": [row[0] for row in rows],
        "rows": [row[1:] for row in rows],
        "total_rows": len(value),
    }


def is_figure(value: object) -> bool:
    figures = sys.modules.get("matplotlib.figure")
    return figures is not None and isinstance(value, figures.Figure)


def chart_of(value: Any) -> Any:
    if not is_figure(value):
        return None
    with warnings.catch_warnings():
        # These would be about e2b-charts, and not about the cell.
        warnings.simplefilter("ignore")
        chart = importlib.import_module("e2b_charts").chart_figure_to_dict(value)
    return to_json(chart, iter(range(MAX_VALUES)), is_strict=False)


def json_of(value: Any) -> Any:
    return to_json(value, iter(range(MAX_VALUES)), is_strict=True) if isinstance(value, (list, dict)) else None


def extra_formats(value: Any, *, has_png: bool = False) -> dict[str, Any]:
    formats = {}
    for mime_type, convert in [(TABLE, table_of), (CHART, chart_of), (JSON, json_of)]:
        # Each format is an extra, which a missing package or an odd value only leaves out.
        with contextlib.suppress(Exception):
            if (converted := convert(value)) is not None:
                formats[mime_type] = converted
    if is_figure(value) and not has_png:
        png = io.BytesIO()
        value.savefig(png, format="png", bbox_inches="tight")
        formats["image/png"] = base64.b64encode(png.getvalue()).decode()
    return formats


def write_output_to_pipes() -> None:
    """Sends `print` straight to the server's pipes, where it stays in order with what child processes write."""
    for stream in (sys.__stdout__, sys.__stderr__):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True, write_through=False)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__


def show_open_figures(display: Callable[[Any], object]) -> None:
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot is None:
        return
    for number in pyplot.get_fignums():
        figure = pyplot.figure(number)
        pyplot.close(figure)
        display(figure)
