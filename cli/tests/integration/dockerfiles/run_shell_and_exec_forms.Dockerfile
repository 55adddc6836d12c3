FROM localhost:1/sandkit-base:1
RUN echo one >/one && mkdir -m 700 /private && ln -s /one /link && ln /one /hard
RUN ["sh", "-c", "echo \"$0 $PWD $HOME $(umask)\" >/two", "zero"]
RUN ["touch", "/$NOT_EXPANDED"]
RUN chmod 4755 /two && chown 7:8 /private && echo kept >/tmp/kept && echo lost >/dev/shm/lost
RUN ls -A /dev/shm >/shared-memory
