# flags: --label given=by-flag
FROM localhost:1/sandkit-base:1
ARG VERSION=1.2
LABEL version=$VERSION "with space"="a \"b\"" \
      base=replaced
LABEL old form
