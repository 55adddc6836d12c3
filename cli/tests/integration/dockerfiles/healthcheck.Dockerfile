FROM localhost:1/sandkit-base:1
HEALTHCHECK --interval=1m30s --timeout=500ms --start-period=5s --retries=7 CMD test -e /ready || exit 1
