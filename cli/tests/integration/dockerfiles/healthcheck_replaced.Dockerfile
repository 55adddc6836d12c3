FROM localhost:1/sandkit-base:1
HEALTHCHECK --retries=2 CMD true
HEALTHCHECK CMD ["test", "-e", "/ready"]
