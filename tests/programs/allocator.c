// usage: allocator [peers]
// Prints how the driver's allocator behaves. With the direct engine, the output must be the same. After each line
// that says "pause" it waits for one on stdin, so that it can be cycled there.
#include <string.h>

#include "kernels.h"

static void wait_for_a_cycle(void) {
    puts("pause");
    MUST(getchar() != '\n');
}

static u64 allocate(u64 bytes) {
    u64 address;
    MUST(cuMemAlloc_v2(&address, bytes));
    return address;
}

static u64 free_bytes(void) {
    size_t free, total;
    MUST(cuMemGetInfo_v2(&free, &total));
    return free;
}

static u64 attribute(int name, u64 address) {
    u64 value = 0;
    MUST(cuPointerGetAttribute(&value, name, address));
    return value;
}

// Whatever differs from run to run is printed by its meaning.
static void print_value(int code, u64 value, u64 start, u64 bytes) {
    if (code) printf(" error %d,", code);
    else if (value == (u64)context) printf(" context,");
    else if (value - start < bytes + 2 * MIB) printf(" start + %lu,", value - start);
    else printf(" %lu,", value);
}

static void describe(u64 start, u64 bytes, u64 offset) {
    int names[] = {1, 2, 3, 4, 6, 9, 10, 11, 12, 13, 14, 15, 21};
    enum { COUNT = sizeof names / sizeof *names };
    u64 values[COUNT] = {0}, found_start = 0;
    void *places[COUNT];
    size_t found_bytes = 0;
    printf("%lu at %lu:", bytes, offset);
    for (int i = 0; i < COUNT; i++) {
        u64 value = 0;
        int code = cuPointerGetAttribute(&value, names[i], start + offset);
        print_value(code, value, start, bytes);
        places[i] = &values[i];
    }
    int code = cuPointerGetAttributes(COUNT, names, places, start + offset);
    for (int i = 0; i < COUNT; i++) print_value(code, values[i], start, bytes);
    code = cuMemGetAddressRange_v2(&found_start, &found_bytes, start + offset);
    print_value(code, found_start, start, bytes);
    printf(" %zu\n", found_bytes);
}

static void try_sizes(void) {
    u64 sizes[] = {0, 1, 6912, 2 * MIB + 1, 16 * MIB - 1, 16 * MIB, 18 * MIB + 1, 1 << 20 | (u64)1 << 40, -1};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        u64 address, handle;
        int code = cuMemAlloc_v2(&address, sizes[i]), one = 1;
        printf("%lu bytes: %d\n", sizes[i], code);
        if (code) continue;
        describe(address, sizes[i], sizes[i] - 1);
        if (sizes[i] > MIB && sizes[i] % (2 * MIB)) describe(address, sizes[i], sizes[i]);
        printf("set %d,", cuPointerSetAttribute(&one, 6, address));
        printf(" retain %d,", cuMemRetainAllocationHandle(&handle, address));
        printf(" free inside %d,", cuMemFree_v2(address + 256));
        printf(" free %d,", i % 2 ? cuMemFree_v2(address) : cuMemFreeAsync(address, NULL) || cuCtxSynchronize());
        printf(" again %d\n", cuMemFree_v2(address));
    }
}

static void outlast_a_cycle(void) {
    u64 bytes = 20 * MIB + 8, address = allocate(bytes), other = allocate(bytes), id = attribute(7, address);
    wait_for_a_cycle();
    describe(address, bytes, 4096);
    printf("same id %d, unlike another %d\n", id == attribute(7, address), id != attribute(7, other));
    MUST(cuMemFree_v2(address) || cuMemFree_v2(other));
}

static void free_behind_a_long_launch(void) {
    u64 address = allocate(32 * MIB);
    void *stream = new_stream();
    MUST(launch_on(stream, spin, 200000000) || launch_on(stream, increment, address));
    printf("free behind a launch: %d,", cuMemFree_v2(address));
    printf(" then %d\n", cuCtxSynchronize());
}

static void allocate_and_free_in_a_capture(void) {
    u64 old = allocate(64 * MIB), before = free_bytes();
    void *stream = new_stream();
    MUST(cuStreamBeginCapture_v2(stream, 2));
    u64 new = allocate(16 * MIB);
    MUST(launch_on(stream, increment, new) || cuMemFree_v2(old));
    void *graph = end_capture(stream);
    launch(fill, 1, 1, new, 1, 0, 0);
    MUST(cuCtxSynchronize());
    wait_for_a_cycle();
    MUST(cuGraphLaunch(graph, stream) || cuStreamSynchronize(stream));
    printf("the graph counted %lu; the old memory is back: %d\n", read_word(new), free_bytes() > before + 32 * MIB);
    MUST(cuMemFree_v2(new));
}

static void end_contexts(void) {
    for (int way = 0; way < 3; way++) {
        u64 before = free_bytes(), address = allocate(256 * MIB), value;
        // A capture that is left open ends with it.
        MUST(cuStreamBeginCapture_v2(new_stream(), 2));
        if (way == 0) MUST(cuDevicePrimaryCtxRelease_v2(0));
        if (way == 1) MUST(cuDevicePrimaryCtxReset_v2(0));
        if (way == 2) MUST(cuCtxDestroy_v2(context));
        MUST(way == 0 ? cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) : cuCtxCreate_v2(&context, 0, 0));
        printf("ended: %d, its memory is back: %d\n", cuPointerGetAttribute(&value, 2, address), free_bytes() > before - 64 * MIB);
    }
    load_kernels();
    u64 address = allocate(16 * MIB);
    launch(fill, 1, 1, address, 1, 7, 0);
    wait_for_a_cycle();
    printf("a new context's word: %lu\n", read_word(address));
}

// Each piece is used in another way: mapped twice, never mapped, read-only, and with its handle released.
static void use_the_vmm_api(void) {
    enum { PIECES = 4 };
    u64 bytes = 4 * MIB, total = allocate(8), handles[PIECES], start, found;
    int properties[8];
    MUST(cuMemAddressReserve(&start, PIECES * bytes, 0, 0, 0));
    for (int i = 0; i < PIECES; i++) MUST(cuMemMap(start + i * bytes, bytes, 0, handles[i] = create_memory(bytes, ON_DEVICE, 0), 0));
    MUST(cuMemSetAccess(start, PIECES * bytes, (int[3]){ON_DEVICE, 0, 3}, 1));
    for (int i = 0; i < PIECES; i++) launch(fill, 256, 256, start + i * bytes, bytes / 8, i + 1, 0);
    u64 twin = map_memory(handles[0], bytes, 0);
    MUST(cuCtxSynchronize() || cuMemUnmap(start + bytes, bytes) || cuMemRelease(handles[3]));
    MUST(cuMemSetAccess(start + 2 * bytes, bytes, (int[3]){ON_DEVICE, 0, 1}, 1));
    printf("unmapping a part: %d\n", cuMemUnmap(start, bytes / 2));
    for (int round = 0; round < 2; round++) wait_for_a_cycle();

    MUST(cuMemMap(start + bytes, bytes, 0, handles[1], 0) || cuMemSetAccess(start + bytes, bytes, (int[3]){ON_DEVICE, 0, 3}, 1));
    for (int i = 0; i < PIECES; i++) {
        u64 address = start + i * bytes, rights;
        MUST(cuMemGetAccess(&rights, (int[2]){ON_DEVICE, 0}, address) || cuMemRetainAllocationHandle(&found, address + 8));
        MUST(cuMemGetAllocationPropertiesFromHandle(properties, found) || cuMemRelease(found));
        printf("piece %d: %lu wrong, rights %lu, same handle %d, kinds %d\n", i, wrong_words_in(address, bytes, i + 1, total),
               rights, found == handles[i], properties[1]);
    }
    launch(fill, 256, 256, twin, bytes / 8, 9, 0);
    printf("through its twin: %lu wrong\n", wrong_words_in(start, bytes, 9, total));
    u64 before = free_bytes();
    MUST(cuMemUnmap(start, PIECES * bytes) || cuMemUnmap(twin, bytes));
    for (int i = 0; i < 3; i++) MUST(cuMemRelease(handles[i]));
    printf("its memory is back: %d\n", free_bytes() >= before + PIECES * bytes);
    MUST(cuMemAddressFree(start, PIECES * bytes) || cuMemFree_v2(total));
}

// Enough of each size to fill several slabs. Every other one is freed and made again.
static void pack_small_ones(void) {
    enum { COUNT = 48 };
    u64 sizes[] = {8, 520, 300000, 700000, MIB, MIB + 8}, addresses[COUNT], total = allocate(8), wrong = 0, aligned = 0;
    for (int round = 0; round < 2; round++)
        for (int i = 0; i < COUNT; i += 1 + round) {
            if (round) MUST(cuMemFree_v2(addresses[i]));
            launch(fill, 16, 256, addresses[i] = allocate(sizes[i / 8]), sizes[i / 8] / 8, i + 1, 0);
        }
    wait_for_a_cycle();
    for (int i = 0; i < COUNT; i++) wrong += wrong_words_in(addresses[i], sizes[i / 8], i + 1, total), aligned += addresses[i] % 256 == 0;
    printf("small ones: %lu wrong, %lu aligned\n", wrong, aligned);
    describe(addresses[9], sizes[1], 8);
    for (int i = 0; i < COUNT; i++) MUST(cuMemFree_v2(addresses[i]));
}

// The second device writes to one block from before it had access, and one from after.
static void use_a_peer(void) {
    void *owner = context;
    u64 blocks[2] = {allocate(16 * MIB)};
    open_device(1);
    u64 own = allocate(16 * MIB);
    MUST(cuCtxEnablePeerAccess(owner, 0) || cuCtxSetCurrent(owner));
    blocks[1] = allocate(16 * MIB);
    MUST(cuCtxSetCurrent(context));
    for (int i = 0; i < 3; i++) launch(fill, 1, 1, i < 2 ? blocks[i] : own, 1, 0, 0);
    for (int round = 0; round < 2; round++) {
        MUST(launch_on(NULL, increment, blocks[0]) || launch_on(NULL, increment, blocks[1]) || launch_on(NULL, increment, own));
        wait_for_a_cycle();
        printf("counted %lu, %lu and %lu\n", read_word(blocks[0]), read_word(blocks[1]), read_word(own));
    }
    printf("enabling again: %d\n", cuCtxEnablePeerAccess(owner, 0));
    MUST(cuCtxDisablePeerAccess(owner));
    printf("copying without access: %d,", cuMemcpyAsync(own + 8, blocks[0], 8, NULL));
    printf(" %lu\n", read_word(own + 8));
    printf("after disabling: %d\n", launch_on(NULL, increment, blocks[1]));
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    open_device(0);
    if (argc > 1 && !strcmp(argv[1], "peers")) {
        use_a_peer();
    } else {
        try_sizes();
        outlast_a_cycle();
        free_behind_a_long_launch();
        allocate_and_free_in_a_capture();
        use_the_vmm_api();
        pack_small_ones();
        end_contexts();
    }
    puts("done");
    return 0;
}
