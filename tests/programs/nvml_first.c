// Opens NVML before the driver, as vLLM's engine does, then waits for its stdin to close.
#include <dlfcn.h>
#include <stdio.h>

static int call(const char *library, const char *function) {
    return ((int (*)(unsigned))dlsym(dlopen(library, RTLD_NOW), function))(0);
}

int main(void) {
    int failed = call("libnvidia-ml.so.1", "nvmlInit_v2") || call("libcuda.so.1", "cuInit");
    dprintf(1, "%d\n", failed);
    return getchar() != EOF;
}
