FROM localhost:1/sandkit-base:1
ENV OLD form with  spaces
ENV A=1 B="two words" C='$A' D=a\ b EMPTY=
ENV A=2 SAW=$A PATH=/opt/bin:$PATH FROM_BASE=changed
ENV LATER=$A "QUOTED"="\$A \n"
RUN echo "$OLD|$A|$B|$C|$D|$EMPTY|$SAW|$LATER|$PATH|$QUOTED" >/env
