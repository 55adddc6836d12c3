"""Has the fault that the tasks repair: `best` picks the worst."""

import tally


def best(rows: list[tuple[str, int]]) -> str:
    sums = tally.totals(rows)
    return min(sums, key=sums.__getitem__)
