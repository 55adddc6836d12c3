FROM localhost:1/sandkit-base:1
ARG NAME=value
COPY <<EOF /expanded
"$NAME" '${NAME}' \$NAME
EOF
COPY --chmod=755 --chown=app <<-"one" <<two /both/
	$NAME
	one
two
