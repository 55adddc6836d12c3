# flags: --build-arg BOTH=given --build-arg LATE=given
FROM localhost:1/sandkit-base:1
ARG BOTH
ENV BOTH=env
ENV LATE=env
ARG LATE
RUN echo "$BOTH $LATE" >/out
