#!/bin/sh
page=$(python3 -c 'from urllib.request import urlopen; print(urlopen("http://127.0.0.1:8000/status.txt").read().decode())')
if [ "$page" = web ]; then reward=1; else reward=0; fi
echo $reward >/logs/verifier/reward.txt
