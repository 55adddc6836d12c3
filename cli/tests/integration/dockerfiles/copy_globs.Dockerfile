FROM localhost:1/sandkit-base:1
COPY *.txt /texts/
COPY fil?.[s-u]xt /one-match
COPY tree/sub/*.md tree/.hid* /deep/
COPY tr* /folder-content/
COPY file.txt nothing* /optional/
