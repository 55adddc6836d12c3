# A 32-bit x86 program runs.
cat >main.s <<'ASSEMBLY'
.globl _start
_start:
    mov $1, %eax
    mov $7, %ebx
    int $0x80
ASSEMBLY
as --32 -o main.o main.s
ld -m elf_i386 -o main main.o
./main || echo $?
