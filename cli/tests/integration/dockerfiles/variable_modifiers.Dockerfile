FROM localhost:1/sandkit-base:1
ENV SET=value EMPTY=""
ENV A=${UNSET:-default} B=${SET:-default} C=${SET:+other} D=${UNSET:+other} E=${EMPTY:-${SET}s} F=${SET}$UNSET$
ENV G="${SET:?must be set}"
