FROM localhost:1/sandkit-base:1
COPY --chmod=750 file.txt /file
COPY --chmod=0711 --chown=app tree/sub/ /data/
