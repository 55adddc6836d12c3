# flags: --secret id=token,src=secret.txt
FROM localhost:1/sandkit-base:1
RUN --mount=type=secret,id=token (wc -c </run/secrets/token; stat -c '%u %a' /run/secrets/token) >/seen
RUN --mount=type=secret,id=token,target=/data/old,uid=1000,mode=0440 stat -c '%s %u %a' /data/old >>/seen
RUN --mount=type=secret,id=absent test ! -e /run/secrets/absent
