#!/bin/sh
if [ "$(cat /app/open.txt)" = 142 ]; then reward=1; else reward=0; fi
echo $reward >/logs/verifier/reward.txt
