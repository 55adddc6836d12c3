# syntax=docker/dockerfile:1
FROM localhost:1/sandkit-base:1
ENV NAME=value
RUN <<EOF
echo one >/lines
# A comment stays in the script.
echo $NAME >>/lines
EOF
RUN <<-END
	#!/bin/awk -f
	BEGIN { print "awk" >"/by-shebang" }
	END
RUN cat <<'A' >/quoted && cat << B >/spaced
$NAME
A
$NAME
B
