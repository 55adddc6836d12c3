FROM scratch
COPY --from=localhost:1/sandkit-base:1 /bin/ /bin/
COPY --from=localhost:1/sandkit-base:1 /home /home
RUN echo runs >/runs
