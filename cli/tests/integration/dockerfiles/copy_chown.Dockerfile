FROM localhost:1/sandkit-base:1
ARG OWNER=app
COPY --chown=$OWNER tree /by-name/made
COPY --chown=app:extra file.txt /with-group
COPY --chown=4321 file.txt /by-number
COPY --chown=12:34 tree /data
RUN echo late:x:2000:2001::/:/bin/sh >>/etc/passwd
COPY --chown=late file.txt /late
