FROM localhost:1/sandkit-base:1
COPY . /app
