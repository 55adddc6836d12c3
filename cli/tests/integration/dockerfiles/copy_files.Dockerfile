FROM localhost:1/sandkit-base:1
COPY file.txt /renamed
COPY file.txt script.sh /new/folder/
COPY file.txt /data
COPY ./tree/../empty /data-link/
COPY ["with space.txt", "/to space/"]
COPY /script.sh /data/old
