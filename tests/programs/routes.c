// usage: routes dlsym|proc-address|fork|constructor
// Loads the driver privately, starts CUDA by one route, and prints its pid. Then it waits for stdin to close.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "driver.h"

static int go[2];

static void *init_when_told(void *init) {
    char byte;
    MUST(read(go[0], &byte, 1) != 1 || ((__typeof__(cuInit) *)init)(0));
    return NULL;
}

// One thread starts CUDA while another, inside dlopen, does the same.
static void race_a_constructor(void *libcuda, void *init) {
    // The driver's own first cuInit needs the loader too, so it is done beforehand, unseen by the shim.
    __typeof__(dlsym) *libc_dlsym = dlsym(dlopen("libc.so.6", RTLD_NOW), "dlsym");
    MUST(((__typeof__(cuInit) *)libc_dlsym(libcuda, "cuInit"))(0));
    pthread_t thread;
    char descriptor[16];
    MUST(pipe(go) || sprintf(descriptor, "%d", go[1]) < 0 || setenv("GO", descriptor, 1));
    MUST(pthread_create(&thread, NULL, init_when_told, init));
    MUST(!dlopen(getenv("PLUGIN"), RTLD_NOW) || pthread_join(thread, NULL));
}

int main(int argc, char **argv) {
    (void)argc;
    void *libcuda = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL), *context;
    __typeof__(cuInit) *init = dlsym(libcuda, "cuInit");
    __typeof__(cuDevicePrimaryCtxRetain) *retain = dlsym(libcuda, "cuDevicePrimaryCtxRetain");
    if (strcmp(argv[1], "dlsym")) {
        __typeof__(cuGetProcAddress_v2) *find = dlsym(libcuda, "cuGetProcAddress_v2");
        MUST(find("cuGetProcAddress", (void **)&find, 12000, 0, NULL));
        MUST(find("cuInit", (void **)&init, 12000, 0, NULL));
        MUST(find("cuDevicePrimaryCtxRetain", (void **)&retain, 12000, 0, NULL));
    }
    // As Python does when it imports a CUDA library and then forks: only the child starts CUDA.
    if (!strcmp(argv[1], "fork") && fork()) return wait(NULL) < 0;
    if (!strcmp(argv[1], "constructor")) race_a_constructor(libcuda, init);
    else MUST(init(0) || retain(&context, 0));
    printf("%d\n", getpid());
    fflush(stdout);
    return getchar() != EOF;
}
