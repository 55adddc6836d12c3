FROM localhost:1/sandkit-base:1
ENV PORTS="81 82" FOLDER=/var/data
EXPOSE 80 53/UDP 8000-8002/tcp $PORTS
VOLUME /one $FOLDER
VOLUME ["/with space", "/data"]
RUN echo written >/data/after-volume
STOPSIGNAL SIGINT
