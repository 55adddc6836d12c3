FROM localhost:1/sandkit-base:1 AS first
ENV INHERITED=yes
WORKDIR /first
RUN touch first
CMD ["first"]

FROM first AS second
RUN echo $INHERITED >second

FROM first
COPY --from=second /first/second copied
