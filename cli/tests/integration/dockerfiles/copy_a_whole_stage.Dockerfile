FROM localhost:1/sandkit-base:1 AS full
RUN rm -r /data/folder

FROM scratch
COPY --from=full / /
