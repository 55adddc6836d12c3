FROM localhost:1/sandkit-base:1
ENV NAME=value
RUN printf 'one\nvalue\n' >/lines; echo awk >/by-shebang; echo '$NAME' >/quoted; echo value >/spaced
