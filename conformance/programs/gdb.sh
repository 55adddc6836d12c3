# gdb stops at a breakpoint, and changes a variable.
echo 'int twice(int n) { return 2 * n; } int main(void) { return twice(1); }' >main.c
gcc -g main.c
gdb --quiet --batch -ex 'break twice' -ex run -ex 'set var n = 3' -ex continue ./a.out | grep -o 'exited with code .*'
