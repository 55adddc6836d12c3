FROM localhost:1/sandkit-base:1
RUN --mount=type=cache,target=/var/cache,id=sandkit-test echo cached >/var/cache/entry
RUN --mount=type=cache,target=/data,id=sandkit-test,sharing=locked cat /data/entry >/seen && test ! -e /data/old
USER app
RUN --mount=type=cache,target=/home/app,uid=1000,gid=100,mode=0700 stat -c '%u %g %a' /home/app >/tmp/owner
