# flags: --build-arg TAG=1
ARG REPOSITORY=localhost:1/sandkit-base
ARG TAG=missing
FROM --platform=$BUILDPLATFORM ${REPOSITORY}:${TAG}
ARG TARGETARCH
ARG TARGETOS
RUN echo $TARGETOS/$TARGETARCH >/platform
