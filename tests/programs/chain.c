// One link in a chain of libraries that pass a call on through RTLD_NEXT. LINK is its digit in the result.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

int chained(void) {
    int (*next)(void) = dlsym(RTLD_NEXT, "chained");
    const char *error = dlerror();
    printf("link %d: %s\n", LINK, error ? error : "no error");
    return LINK + 10 * (next ? next() : 0);
}

// Runs before the shim's own constructor.
__attribute__((constructor)) static void early(void) { printf("early %d: %d\n", LINK, !!dlsym(RTLD_NEXT, "chained")); }
