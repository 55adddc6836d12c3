FROM localhost:1/sandkit-base:1
RUN sleep 1234 >/dev/null 2>&1 &
RUN ps | grep -c '[s]leep 1234' >/count || true
