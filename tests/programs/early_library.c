// A library whose constructor uses the driver, although it does not name the driver among its needs.
#define _GNU_SOURCE
#include <dlfcn.h>

#include "driver.h"

__typeof__(cuLaunchKernel) *in_a_library = cuLaunchKernel, *looked_up_early;

__attribute__((constructor)) static void use_the_driver(void) {
#ifdef INIT_FIRST
    MUST(cuInit(0));
#endif
    looked_up_early = dlsym(RTLD_DEFAULT, "cuLaunchKernel");
}
