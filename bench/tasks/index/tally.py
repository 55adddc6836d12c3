"""The dependency that the tasks install."""

from collections.abc import Iterable


def totals(rows: Iterable[tuple[str, int]]) -> dict[str, int]:
    sums: dict[str, int] = {}
    for key, amount in rows:
        sums[key] = sums.get(key, 0) + amount
    return sums


def bar_chart(values: dict[str, int]) -> str:
    most = max(values.values())
    bars = (
        f'<rect y="{row * 24}" width="{300 * value // most}" height="20"/>'
        f'<text x="310" y="{row * 24 + 15}">{key}: {value}</text>'
        for row, (key, value) in enumerate(values.items())
    )
    return f'<svg xmlns="http://www.w3.org/2000/svg" width="440" height="{len(values) * 24}">{"".join(bars)}</svg>'
