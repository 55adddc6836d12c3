FROM localhost:1/sandkit-base:1
USER app
WORKDIR /made/for/app
