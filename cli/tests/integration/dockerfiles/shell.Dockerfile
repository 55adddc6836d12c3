FROM localhost:1/sandkit-base:1
SHELL ["/bin/env", "VIA=shell", "sh", "-ec"]
RUN echo $VIA >/via
CMD echo command
ENTRYPOINT echo entry
