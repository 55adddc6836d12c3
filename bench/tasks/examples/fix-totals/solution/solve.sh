#!/bin/sh
sed -i 's/int(float(line)) \* 100/round(float(line) * 100)/; s/text.splitlines()/text.split()/' /app/totals.py
