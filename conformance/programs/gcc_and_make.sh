# make builds a shared library and a program in parallel.
echo 'int answer(void) { return 42; }' >library.c
printf '%s\n' '#include <stdio.h>' 'int answer(void);' 'int main(void) { printf("%d\n", answer()); }' >main.c
printf '%b\n' 'main: main.o libanswer.so\n\tgcc -o main main.o -L. -lanswer' \
  'libanswer.so: library.c\n\tgcc -shared -fPIC -o libanswer.so library.c' >Makefile
make --silent --jobs 2
LD_LIBRARY_PATH=. ./main
