FROM python:3.12-slim
RUN useradd --create-home web && install -d -o web /srv/site
WORKDIR /srv/site
