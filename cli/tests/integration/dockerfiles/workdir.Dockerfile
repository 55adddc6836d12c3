FROM localhost:1/sandkit-base:1
WORKDIR /a
ENV NEXT=c
WORKDIR b/$NEXT
RUN pwd >here
WORKDIR ../d e
COPY file.txt .
WORKDIR /data-link/under
RUN touch there
