FROM localhost:1/sandkit-base:1
ADD archive.tar /plain
ADD archive.tar.gz /data/
ADD archive.tar.bz2 archive.tar.xz /two/
COPY archive.tar /not-unpacked/
