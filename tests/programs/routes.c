// usage: routes dlsym|proc-address|fork
// Loads the driver privately, starts CUDA by one route, and prints its pid. Then it waits for stdin to close.
#include <dlfcn.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "driver.h"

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
    MUST(init(0));
    MUST(retain(&context, 0));
    printf("%d\n", getpid());
    fflush(stdout);
    return getchar() != EOF;
}
