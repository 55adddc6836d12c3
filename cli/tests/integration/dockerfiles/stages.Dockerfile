FROM localhost:1/sandkit-base:1 AS Builder
RUN mkdir -p /out/sub && echo built >/out/sub/file && chown -R app /out/sub && ln -s sub/file /out/link

FROM localhost:1/sandkit-base:1 AS unused
RUN exit 1

FROM localhost:1/sandkit-base:1
COPY --from=builder /out /by-name
COPY --from=0 out/link /followed
COPY --from=BUILDER --chown=5:6 /out/s*/f* /glob/
