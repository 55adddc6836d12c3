# escape=`
FROM localhost:1/sandkit-base:1
ENV BACKSLASH=c:\path QUOTE="a`"b" `
    NEXT=`$BACKSLASH
RUN echo "$BACKSLASH" `
    "$NEXT" >/out
