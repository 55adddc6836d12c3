# flags: --build-arg GIVEN=given --build-arg GLOBAL_GIVEN=outer
ARG GLOBAL=global
ARG GLOBAL_GIVEN=replaced
ARG HIDDEN=hidden
FROM localhost:1/sandkit-base:1
RUN echo "[$GIVEN]" >/before
ARG GIVEN=default
ARG DEFAULT=$GIVEN-and-more
ARG GLOBAL
ARG GLOBAL_GIVEN
ARG NO_VALUE
ENV KEPT=$DEFAULT
RUN echo "$GIVEN|$DEFAULT|$GLOBAL|$GLOBAL_GIVEN|$HIDDEN|${NO_VALUE-unset}" >/args
