"""Sums the prices in a text that has one on each line."""


def total_cents(text: str) -> int:
    return sum(int(float(line)) * 100 for line in text.splitlines())
