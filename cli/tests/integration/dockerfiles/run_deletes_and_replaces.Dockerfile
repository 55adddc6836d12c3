FROM localhost:1/sandkit-base:1
RUN rm /data/old && rm -r /data/folder
RUN mkdir /data/folder && echo new >/data/folder/new
RUN mkdir /gone && touch /gone/file && mv /home/app /home/moved
RUN rm -r /gone && echo file >/gone
