FROM python:3.12-slim
ARG CUSTOMER
WORKDIR /srv
RUN echo "$CUSTOMER" >customer
CMD ["python3", "-m", "http.server", "8000"]
