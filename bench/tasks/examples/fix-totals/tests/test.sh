#!/bin/sh
if PYTHONPATH=/app python3 -m unittest discover /tests; then reward=1; else reward=0; fi
echo $reward >/logs/verifier/reward.txt
