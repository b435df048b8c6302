// A context with the tests' kernels in it.
#pragma once
#include "driver.h"

#define MIB ((u64)1 << 20)

static void *context, *fill, *count_wrong, *increment, *spin;

static inline void load_kernels(void) {
    static char ptx[1 << 16];
    FILE *file = fopen(KERNELS, "r");
    MUST(!file || !fread(ptx, 1, sizeof ptx - 1, file) || fclose(file));
    void *module;
    MUST(cuModuleLoadData(&module, ptx));
    MUST(cuModuleGetFunction(&fill, module, "fill"));
    MUST(cuModuleGetFunction(&count_wrong, module, "count_wrong"));
    MUST(cuModuleGetFunction(&increment, module, "increment"));
    MUST(cuModuleGetFunction(&spin, module, "spin"));
}

static inline void open_device(int device) {
    MUST(cuInit(0));
    MUST(cuDevicePrimaryCtxRetain(&context, device));
    MUST(cuCtxSetCurrent(context));
    load_kernels();
}

static inline void launch(void *kernel, unsigned grid, unsigned threads, u64 a, u64 b, u64 c, u64 d) {
    void *arguments[] = {&a, &b, &c, &d};
    MUST(cuLaunchKernel(kernel, grid, 1, 1, threads, 1, 1, 0, NULL, arguments, NULL));
}

// One thread of a kernel that takes one argument.
static inline int launch_on(void *stream, void *kernel, u64 argument) {
    return cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, (void *[]){&argument}, NULL);
}

static inline void *new_stream(void) {
    void *stream;
    MUST(cuStreamCreate(&stream, 1));
    return stream;
}

static inline void *end_capture(void *stream) {
    void *graph, *runnable;
    MUST(cuStreamEndCapture(stream, &graph));
    MUST(cuGraphInstantiateWithFlags(&runnable, graph, 0));
    return runnable;
}

static inline u64 read_word(u64 address) {
    u64 word;
    MUST(cuMemcpyDtoH_v2(&word, address, 8));
    return word;
}

// The VMM API's kinds of location.
enum { ON_DEVICE = 1, ON_HOST = 3 };

// Memory that can be exported as a descriptor.
static inline u64 create_memory(u64 bytes, int kind, int device) {
    u64 handle;
    MUST(cuMemCreate(&handle, bytes, (int[8]){1, 1, kind, kind == ON_HOST ? 0 : device}, 0));
    return handle;
}

// For that device to read and write, and for the CPU if it is the host's.
static inline u64 map_memory(u64 handle, u64 bytes, int device) {
    u64 address;
    int properties[8];
    MUST(cuMemGetAllocationPropertiesFromHandle(properties, handle));
    MUST(cuMemAddressReserve(&address, bytes, 0, 0, 0));
    MUST(cuMemMap(address, bytes, 0, handle, 0));
    MUST(cuMemSetAccess(address, bytes, (int[6]){ON_DEVICE, device, 3, ON_HOST, 0, 3}, properties[2] == ON_HOST ? 2 : 1));
    return address;
}

// `total` is a word on the device.
static inline u64 wrong_words_in(u64 address, u64 bytes, u64 seed, u64 total) {
    launch(fill, 1, 1, total, 1, 0, 0);
    launch(count_wrong, 256, 256, address, bytes / 8, seed, total);
    return read_word(total);
}
