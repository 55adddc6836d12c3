FROM localhost:1/sandkit-base:1
COPY tree /new/tree
COPY tree/ /data/
COPY tree/private /tmp
COPY tree/sub tree/private /merged/
