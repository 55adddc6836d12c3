# flags: --target wanted
FROM localhost:1/sandkit-base:1 AS wanted
RUN touch /wanted

FROM wanted
RUN --mount=type=ssh exit 1
