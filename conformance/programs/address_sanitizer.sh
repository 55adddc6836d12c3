# AddressSanitizer reports a heap overflow.
printf '%s\n' '#include <stdlib.h>' 'int main(int count, char **_) { char *bytes = malloc(1); return bytes[count]; }' >main.c
gcc -fsanitize=address main.c
# This version fails now and then where the kernel randomises addresses with 32 bits.
for _ in 1 2 3 4 5 6 7 8; do
  timeout 20 ./a.out 2>&1 | head -n 20 >report || true
  grep -m 1 -o heap-buffer-overflow report && exit
done
cat report >&2
exit 1
