// A library that links the driver. With START_IN_CONSTRUCTOR, it starts CUDA while it holds the loader's lock.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include "driver.h"

int sees_cuda(void) { return dlsym(RTLD_DEFAULT, "cuInit") != NULL && cuCtxSynchronize() != -1; }

#ifdef START_IN_CONSTRUCTOR
// Tells the program to call cuInit on another thread, which gets as far as the loader's lock and waits.
__attribute__((constructor)) static void start(void) {
    void *context;
    MUST(write(atoi(getenv("GO")), "", 1) != 1 || usleep(200000));
    MUST(cuInit(0));
    MUST(cuDevicePrimaryCtxRetain(&context, 0));
}
#endif
