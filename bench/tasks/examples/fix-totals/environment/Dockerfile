FROM python:3.12-slim
WORKDIR /app
COPY totals.py .
RUN python3 -m compileall -q .
