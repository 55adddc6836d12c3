# A comment

  from localhost:1/sandkit-base:1
run echo a \
  # A comment inside
    b \	

    c >/joined # This is the shell's comment
	Env SPLIT=one\
two
RUN echo $((1 << 4)) '#' >/shift
