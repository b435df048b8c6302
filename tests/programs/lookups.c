// Prints what the loader and the driver answer to many look-ups. With the shim, the output must be the same.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <string.h>

#include "driver.h"

int chained(void);

static void look_up(const char *scope, void *handle, const char *name) {
    errno = 77;
    void *found = dlsym(handle, name);
    int after = errno;
    const char *error = dlerror();
    Dl_info info = {0};
    if (found) dladdr(found, &info);
    // The message starts with the path of the object that asked, which may be the shim's for a watched name.
    if (error && !strncmp(name, "cuInit", 6)) error = strstr(error, "undefined");
    printf("%s %s: %s, errno %d, %s\n", scope, name, found ? info.dli_sname : "missing", after, error ? error : "no error");
}

static void look_up_everywhere(void *libcuda) {
    const char *names[] = {"cuInit", "cuNoSuchCall", "cudnnCreate", "curl_easy_init", "chained", "getpid"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        look_up("default", RTLD_DEFAULT, names[i]);
        look_up("next", RTLD_NEXT, names[i]);
        look_up("self", dlopen(NULL, RTLD_LAZY), names[i]);
        if (libcuda && strcmp(names[i], "cuInit")) look_up("libcuda", libcuda, names[i]);
    }
}

// Finds out which of the candidates `found` is. A wrapper must be the one that dlsym gives for that name.
static const char *variant(void *libcuda, const char *name, void *found) {
    static char symbol[64];
    const char *suffixes[] = {"", "_v2", "_v3", "_v4", "_ptsz"};
    for (size_t i = 0; found && i < sizeof suffixes / sizeof *suffixes; i++) {
        snprintf(symbol, sizeof symbol, "%s%s", name, suffixes[i]);
        if (dlsym(libcuda, symbol) == found) return symbol;
    }
    return found ? "unexported" : "null";
}

int main(void) {
    printf("chain: %d\n", chained());
    look_up_everywhere(NULL);
    look_up_everywhere(dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL));
    int (*plugin_sees_cuda)(void) = dlsym(dlopen(getenv("PLUGIN"), RTLD_NOW | RTLD_LOCAL), "sees_cuda");
    printf("a plugin that links it: %d\n", plugin_sees_cuda());
    void *libcuda = dlopen("libcuda.so.1", RTLD_NOW | RTLD_GLOBAL);
    look_up_everywhere(libcuda);

    __typeof__(cuGetProcAddress) *old = dlsym(libcuda, "cuGetProcAddress");
    __typeof__(cuGetProcAddress_v2) *new;
    MUST(old("cuGetProcAddress", (void **)&new, 12000, 0));
    const char *names[] = {"cuInit", "cuGetProcAddress", "cuCtxCreate", "cuMemFree", "cuMemFreeAsync",
                           "cuMemAllocManaged", "cuIpcOpenMemHandle", "cuMemAlloc", "cuNoSuchCall"};
    int versions[] = {5000, 11030, 11040, 12000, 12080, 99000};
    for (size_t n = 0; n < sizeof names / sizeof *names; n++)
        for (size_t v = 0; v < sizeof versions / sizeof *versions; v++)
            for (u64 flags = 0; flags <= 2; flags++) {
                void *by_old = NULL, *by_new = NULL;
                int status = -1, old_code = old(names[n], &by_old, versions[v], flags);
                int new_code = new(names[n], &by_new, versions[v], flags, &status);
                printf("%s %d %lu: %d %s, ", names[n], versions[v], flags, old_code, variant(libcuda, names[n], by_old));
                printf("%d %d %s\n", new_code, status, variant(libcuda, names[n], by_new));
            }
    return 0;
}
