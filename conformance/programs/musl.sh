# A program that is linked with musl resolves localhost, and runs a thread.
cat >main.c <<'C'
#include <netdb.h>
#include <pthread.h>
#include <stdio.h>

static void *resolve(void *name) {
    struct addrinfo *found;
    printf("%d\n", getaddrinfo(name, 0, 0, &found));
    return 0;
}

int main(void) {
    pthread_t thread;
    return pthread_create(&thread, 0, resolve, "localhost") || pthread_join(thread, 0);
}
C
musl-gcc main.c
./a.out
