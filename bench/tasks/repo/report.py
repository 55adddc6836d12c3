"""Draws the totals of sales.csv."""

import csv
from pathlib import Path

import tally

with open("sales.csv", newline="") as sales:
    totals = tally.totals((region, int(amount)) for region, amount in csv.reader(sales))
Path("chart.svg").write_text(tally.bar_chart(totals))
