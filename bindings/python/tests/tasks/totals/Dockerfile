FROM python:3.12-slim
RUN useradd --create-home analyst && seq 10 >/home/analyst/numbers && chown analyst /home/analyst/numbers
USER analyst
WORKDIR /home/analyst
