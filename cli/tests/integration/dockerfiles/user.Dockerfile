FROM localhost:1/sandkit-base:1
USER app
RUN echo $(id -u; id -G) >/home/app/by-name && echo $HOME >>/home/app/by-name
USER 1234:5678
RUN echo $(id -u; id -G) >/tmp/by-number
COPY file.txt /still-roots
USER root
RUN id -u >/root-again
USER app:extra
RUN echo $(id -u; id -G) >/home/app/with-group
