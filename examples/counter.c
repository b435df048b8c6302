// A server whose counter lives on the GPU. Each connection adds one and gets the new value.
//
//   cc examples/counter.c -o counter -ldl
//   cuwake run --name counter -- ./counter 7000
//
// It loads the driver at run time, so building it needs no CUDA toolkit. Port 0 takes any free port. A second
// argument is the counter's first value.
#include <arpa/inet.h>
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static const char KERNEL[] =
    ".version 7.0\n.target sm_60\n.address_size 64\n"
    ".visible .entry increment(.param .u64 counter) {\n"
    "    .reg .u64 address;\n"
    "    ld.param.u64 address, [counter];\n"
    "    red.add.u64 [address], 1;\n"
    "    ret;\n"
    "}\n";

static void *libcuda;

static void fail(const char *what, int code) {
    fprintf(stderr, "counter: %s failed (%d)\n", what, code);
    exit(1);
}

// Calls the driver function `name`, whose parameter list is `types`.
#define CU(name, types, ...)                                                \
    do {                                                                    \
        int code = ((int(*) types)dlsym(libcuda, #name))(__VA_ARGS__);      \
        if (code) fail(#name, code);                                        \
    } while (0)

int main(int argc, char **argv) {
    if (!(libcuda = dlopen("libcuda.so.1", RTLD_NOW))) fail(dlerror(), 0);
    void *context, *module, *increment;
    uint64_t counter, value = argc > 2 ? strtoull(argv[2], NULL, 10) : 100;
    CU(cuInit, (unsigned), 0);
    CU(cuDevicePrimaryCtxRetain, (void **, int), &context, 0);
    CU(cuCtxSetCurrent, (void *), context);
    CU(cuModuleLoadData, (void **, const void *), &module, KERNEL);
    CU(cuModuleGetFunction, (void **, void *, const char *), &increment, module, "increment");
    CU(cuMemAlloc_v2, (uint64_t *, size_t), &counter, sizeof value);
    CU(cuMemcpyHtoD_v2, (uint64_t, const void *, size_t), counter, &value, sizeof value);

    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(argc > 1 ? atoi(argv[1]) : 7000)};
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (bind(listener, (void *)&address, length) || listen(listener, 16)) fail("listening", 0);
    getsockname(listener, (void *)&address, &length);
    printf("listening on 127.0.0.1:%d\n", ntohs(address.sin_port));
    fflush(stdout);

    for (;;) {
        int client = accept(listener, NULL, NULL);
        if (client < 0) continue;
        // While the process is checkpointed, this call waits.
        void *arguments[] = {&counter};
        CU(cuLaunchKernel, (void *, int, int, int, int, int, int, int, void *, void **, void **),
           increment, 1, 1, 1, 1, 1, 1, 0, NULL, arguments, NULL);
        CU(cuMemcpyDtoH_v2, (void *, uint64_t, size_t), &value, counter, sizeof value);
        char reply[32];
        send(client, reply, snprintf(reply, sizeof reply, "%lu\n", value), MSG_NOSIGNAL);
        close(client);
    }
}
