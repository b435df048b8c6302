// Shares memory and events with other copies of itself. It answers each line on stdin with one. Each block that it
// makes or imports gets the next number, from 0.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/prctl.h>

#include "kernels.h"
#include "passing.h"

static struct Block { u64 address, bytes, handle; } blocks[16];
static int block_count, device;
static u64 total, touches;
static void *event, *stream;
static pthread_t toucher;
static atomic_int stopping;

static void create(u64 bytes, int kind) {
    u64 handle = create_memory(bytes, kind, device);
    blocks[block_count++] = (struct Block){map_memory(handle, bytes, device), bytes, handle};
}

static void allocate(u64 bytes) {
    blocks[block_count].bytes = bytes;
    MUST(cuMemAlloc_v2(&blocks[block_count++].address, bytes));
}

static void send_block(struct Block *block, int pid) {
    int descriptor;
    MUST(cuMemExportToShareableHandle(&descriptor, block->handle, 1, 0));
    send_descriptor(pid, descriptor, block->bytes);
    close(descriptor);
}

static int receive_block(void) {
    u64 bytes, handle;
    long descriptor = receive_descriptor(&bytes);
    int code = cuMemImportFromShareableHandle(&handle, (void *)descriptor, 1);
    close(descriptor);
    if (!code) blocks[block_count++] = (struct Block){map_memory(handle, bytes, device), bytes, handle};
    return code;
}

static void print_handle(IpcHandle handle) {
    for (size_t i = 0; i < sizeof handle; i++) printf("%02hhx", handle.bytes[i]);
    puts("");
}

static IpcHandle read_handle(const char *hex) {
    IpcHandle handle;
    for (size_t i = 0; i < sizeof handle; i++) sscanf(hex + 2 * i, "%2hhx", (unsigned char *)&handle.bytes[i]);
    return handle;
}

static int open_block(const char *hex) {
    u64 address, start;
    size_t bytes;
    int code = cuIpcOpenMemHandle_v2(&address, read_handle(hex), 1);
    if (code) return code;
    MUST(cuMemGetAddressRange_v2(&start, &bytes, address) || start != address);
    blocks[block_count++] = (struct Block){address, bytes, 0};
    return 0;
}

static void *finish_stream(void *unused) {
    MUST(cuCtxSetCurrent(context) || cuStreamSynchronize(stream));
    return unused;
}

// The block has its new data only once the event has passed.
static void fill_slowly(struct Block *block, u64 seed) {
    u64 words = block->bytes / 8;
    MUST(launch_on(stream, spin, 300000000));
    MUST(cuLaunchKernel(fill, 256, 1, 1, 256, 1, 1, 0, stream, (void *[]){&block->address, &words, &seed}, NULL));
    MUST(cuEventRecord(event, stream) || pthread_create(&(pthread_t){0}, NULL, finish_stream, NULL));
}

// As a library's proxy thread does, with no CUDA call.
static void *touch(void *word) {
    for (touches = 0; !stopping; touches++) atomic_fetch_add((atomic_ulong *)word, 1);
    return NULL;
}

static void exit_with_seven(int signal) { _exit(signal == SIGSEGV ? 7 : 1); }

int main(void) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    open_inbox();
    char line[512];
    while (fgets(line, sizeof line, stdin)) {
        char verb[32] = "", word[200] = "";
        u64 second = 0, answer = 0;
        sscanf(line, "%31s %199s %lu", verb, word, &second);
        u64 first = strtoull(word, NULL, 10);
        struct Block *block = &blocks[first % 16];
        IpcHandle handle;
#define ON(name) else if (!strcmp(verb, name))
        if (!strcmp(verb, "context")) { open_device(device = first); stream = new_stream(); MUST(cuMemAlloc_v2(&total, 8)); }
        ON("device") create(first, ON_DEVICE);
        ON("host") create(first, ON_HOST);
        ON("allocate") allocate(first);
        ON("fill") { launch(fill, 256, 256, block->address, block->bytes / 8, second, 0); MUST(cuCtxSynchronize()); }
        ON("check") answer = wrong_words_in(block->address, block->bytes, second, total);
        ON("try-read") answer = cuMemcpyDtoH_v2(&second, block->address, 8);
        ON("same") answer = block->address == blocks[second].address;
        ON("send") send_block(block, second);
        ON("receive") answer = receive_block();
        ON("unmap") answer = cuMemUnmap(block->address, block->bytes) || cuMemRelease(block->handle);
        ON("handle") { MUST(cuIpcGetMemHandle(&handle, block->address + 8)); print_handle(handle); continue; }
        ON("open") answer = open_block(word);
        ON("close") answer = cuIpcCloseMemHandle(block->address);
        ON("free") answer = cuMemFree_v2(block->address);
        ON("reset") MUST(cuDevicePrimaryCtxReset_v2(device));
        ON("event") { MUST(cuEventCreate(&event, 6) || cuIpcGetEventHandle(&handle, event)); print_handle(handle); continue; }
        ON("open-event") answer = cuIpcOpenEventHandle(&event, read_handle(word));
        ON("fill-slowly") fill_slowly(block, second);
        ON("wait") MUST(cuStreamWaitEvent(stream, event, 0) || cuStreamSynchronize(stream));
        ON("destroy-event") answer = cuEventDestroy_v2(event);
        ON("touch") MUST(pthread_create(&toucher, NULL, touch, (void *)block->address));
        ON("touches") { stopping = 1; pthread_join(toucher, NULL); answer = touches; }
        ON("word") answer = *(u64 *)block->address;
        ON("catch") signal(SIGSEGV, exit_with_seven);
        ON("attribute") { int value; MUST(cuDeviceGetAttribute(&value, first, device)); answer = value; }
        ON("fabric") answer = cuMemCreate(&second, 2 * MIB, (int[8]){1, 8, ON_DEVICE, device}, 0);
        ON("multicast") answer = cuMulticastCreate(&second, NULL);
        ON("free-bytes") MUST(cuMemGetInfo_v2(&answer, &second));
        else MUST(printf("unknown request %s", line));
        printf("%lu\n", answer);
    }
    return 0;
}
