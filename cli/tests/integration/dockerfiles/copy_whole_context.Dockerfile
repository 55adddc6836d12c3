FROM localhost:1/sandkit-base:1
WORKDIR /app
COPY . .
