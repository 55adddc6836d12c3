FROM python:3.12-slim
WORKDIR /srv
RUN seq 1000 | awk '{ print $1 "," ($1 % 7 ? "closed" : "open") }' >orders.csv
CMD ["python3", "-m", "http.server", "8000"]
