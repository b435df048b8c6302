// Counts in one large allocation, on a thread for each route to the driver, until a line comes on stdin. Then it
// prints the routes whose counters are wrong. It is built as a program, and as a library for host.c.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "kernels.h"

typedef __typeof__(cuLaunchKernel) Launch;
typedef struct { u64 words[16]; } Words;
typedef struct {
    size_t size;
    int (*increment)(u64);
    double (*weigh)(u64, u64, u64, u64, u64, u64, Words, double);
} SimulatedTable;

static struct Route {
    const char *name;
    Launch *launch;
    int (*increment)(u64);
    int captures;
    u64 counter, done;
    pthread_t thread;
} routes[16];
static int route_count;
static atomic_int stopping;

static Launch *volatile in_a_variable = cuLaunchKernel, *from_a_constructor;
#ifdef IN_EACH_THREAD
__thread Launch *in_each_thread = cuLaunchKernel;
#endif

// From early_library.c, where it is linked.
extern Launch *in_a_library, *looked_up_early;

__attribute__((constructor)) static void copy_an_import(void) { from_a_constructor = cuLaunchKernel; }

static void *count(void *argument) {
    struct Route *route = argument;
    MUST(cuCtxSetCurrent(context));
    void *stream = new_stream(), *graph = NULL, *arguments[] = {&route->counter};
    for (; !stopping; route->done++) {
        if (route->captures && route->done % 64 == 0) {
            MUST(cuStreamBeginCapture_v2(stream, 1) || usleep(2000) || launch_on(stream, increment, route->counter));
            graph = end_capture(stream);
        }
        if (graph) MUST(cuGraphLaunch(graph, stream));
        else if (route->increment) MUST(route->increment(route->counter));
        else if (route->launch) MUST(route->launch(increment, 1, 1, 1, 1, 1, 1, 0, NULL, arguments, NULL));
        else MUST(launch_on(stream, increment, route->counter));
        // No other call, so that only this route's own gate can hold the thread.
        usleep(500);
    }
    MUST(cuStreamSynchronize(stream));
    return NULL;
}

static void add(struct Route route) { routes[route_count++] = route; }

// Before cuInit, as the runtime does.
static void find_routes(void) {
    void *libcuda = dlopen("libcuda.so.1", RTLD_NOW), *found;
    __typeof__(dlsym) *libc_dlsym = dlsym(dlopen("libc.so.6", RTLD_NOW), "dlsym");
    add((struct Route){.name = "import"});
    add((struct Route){.name = "graph", .captures = 1});
    add((struct Route){.name = "variable", .launch = in_a_variable});
    add((struct Route){.name = "constructor", .launch = from_a_constructor});
#ifdef EARLY_LIBRARY
    add((struct Route){.name = "copied variable", .launch = in_a_library});
    add((struct Route){.name = "early dlsym", .launch = looked_up_early});
#endif
    add((struct Route){.name = "dlsym", .launch = dlsym(libcuda, "cuLaunchKernel")});
    add((struct Route){.name = "libc's dlsym", .launch = libc_dlsym(libcuda, "cuLaunchKernel")});
    __typeof__(cuGetProcAddress_v2) *find = libc_dlsym(libcuda, "cuGetProcAddress_v2");
    MUST(find("cuLaunchKernel", &found, 12000, 2, NULL));
    add((struct Route){.name = "cuGetProcAddress", .launch = found});

    MUST(cuGetProcAddress_v2("cuSimIncrement", &found, 12000, 0, NULL));
    if (!found) return;
    add((struct Route){.name = "no symbol", .increment = found});
    const SimulatedTable *table;
    MUST(cuGetExportTable((const void **)&table, (char[16]){1}));
    add((struct Route){.name = "private table", .increment = table->increment});
    MUST(table->weigh(1, 1, 1, 1, 1, 1, (Words){{[0] = 10, [15] = 100}}, 0.5) != (21 + 7 * 10 + 22 * 100) * 0.5);
}

int main(void) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    find_routes();
    open_device(0);
    u64 memory;
    MUST(cuMemAlloc_v2(&memory, 16 * MIB));
    launch(fill, 256, 256, memory, 16 * MIB / 8, 0, 0);
    MUST(cuCtxSynchronize());
    for (int i = 0; i < route_count; i++) {
        routes[i].counter = memory + i * MIB / 2;
        MUST(pthread_create(&routes[i].thread, NULL, count, &routes[i]));
    }
    puts("ready");
    getchar();
    stopping = 1;
    for (int i = 0; i < route_count; i++) pthread_join(routes[i].thread, NULL);
    MUST(cuCtxSynchronize());
    for (struct Route *route = routes; route < routes + route_count; route++)
        if (!route->done || read_word(route->counter) != route->done) printf("%s is wrong; ", route->name);
    puts("checked");
    return 0;
}
