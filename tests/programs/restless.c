// usage: restless LIBRARY
// Loads a library over and over while another thread makes the environment move. Whoever reads it then may crash.
#include <dlfcn.h>
#include <pthread.h>

#include "driver.h"

static void *change_the_environment(void *unused) {
    for (;; clearenv())
        for (int i = 0; i < 200; i++) {
            char name[16];
            sprintf(name, "V%d", i);
            setenv(name, "1", 1);
        }
    return unused;
}

int main(int argc, char **argv) {
    pthread_t thread;
    MUST(argc != 2 || pthread_create(&thread, NULL, change_the_environment, NULL));
    for (int i = 0; i < 5000; i++) MUST(dlclose(dlopen(argv[1], RTLD_LAZY)));
    _Exit(0);
}
