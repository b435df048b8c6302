// usage: host LIBRARY
// Runs a library's main. The library brings the driver in with it, and binds to it ahead of any preload.
#define _GNU_SOURCE
#include <dlfcn.h>

int main(int argc, char **argv) {
    (void)argc;
    return ((int (*)(void))dlsym(dlopen(argv[1], RTLD_NOW | RTLD_DEEPBIND), "main"))();
}
