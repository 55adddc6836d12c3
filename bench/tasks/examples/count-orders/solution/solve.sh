#!/bin/sh
python3 -c 'from urllib.request import urlopen; print(urlopen("http://orders:8000/orders.csv").read().decode())' |
  grep -c ',open$' >/app/open.txt
