FROM localhost:1/sandkit-base:1
RUN echo "\"value\" 'value' \$NAME" >/expanded
RUN mkdir /both && echo '$NAME' >/both/one && touch /both/two && chmod 755 /both/* && chown -R app:users /both
