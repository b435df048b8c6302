// The program that the tests checkpoint. It checks its own state, and answers each line on stdin with one.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "kernels.h"

enum { MOST = 24 };

static void *stream, *graph;
static struct { u64 address, bytes, seed; } blocks[MOST];
static int block_count;
static u64 scratch, next_seed = 1, shared, captured, mapped_at;
static char *pinned;

static atomic_int stopping;
static struct Worker { pthread_t thread; u64 counter, done; } workers[MOST];
static int worker_count;

static u64 zeroed_word(void) {
    u64 address;
    MUST(cuMemAlloc_v2(&address, 8));
    launch(fill, 1, 1, address, 1, 0, 0);
    return address;
}

static void make_context(int device) {
    open_device(device);
    scratch = zeroed_word();
}

static void fill_block(int index, u64 seed) {
    blocks[index].seed = seed;
    launch(fill, 256, 256, blocks[index].address, blocks[index].bytes / 8, seed, 0);
    MUST(cuCtxSynchronize());
}

static void add_block(u64 bytes, u64 seed) {
    MUST(cuMemAlloc_v2(&blocks[block_count].address, blocks[block_count].bytes = bytes));
    fill_block(block_count++, seed);
}

// As PyTorch's expandable segments do it.
static void add_vmm_block(u64 bytes) {
    u64 address, handle;
    MUST(cuMemAddressReserve(&address, bytes, 0, 0, 0) || cuMemCreate(&handle, bytes, (int[8]){1, 0, 1}, 0));
    MUST(cuMemMap(address, bytes, 0, handle, 0) || cuMemSetAccess(address, bytes, (int[3]){1, 0, 3}, 1));
    blocks[block_count].address = address;
    blocks[block_count].bytes = bytes;
    fill_block(block_count++, next_seed++);
}

// The file's bytes go to an allocation of their size. Later it counts those that differ.
static u64 with_file(const char *path, int compares) {
    static u64 address;
    int file = open(path, O_RDONLY);
    u64 bytes = lseek(file, 0, SEEK_END), wrong = 0;
    char *expected = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, file, 0), *found = malloc(bytes);
    if (compares) MUST(cuMemcpyDtoH_v2(found, address, bytes));
    else MUST((address && cuMemFree_v2(address)) || cuMemAlloc_v2(&address, bytes) || cuMemcpyHtoD_v2(address, expected, bytes));
    for (u64 at = 0; compares && at < bytes; at++) wrong += found[at] != expected[at];
    free(found);
    MUST(munmap(expected, bytes) || close(file));
    return compares ? wrong : address;
}

static u64 last_block(void) { return blocks[block_count - 1].address; }

static void toggle_bit(u64 bit) {
    u64 address = last_block() + bit / 64 * 8, word = read_word(address) ^ (u64)1 << bit % 64;
    MUST(cuMemcpyHtoD_v2(address, &word, 8));
}

// Behind a long kernel, the last block gets new data.
static void queue_spin(u64 milliseconds) {
    u64 address = last_block(), words = blocks[block_count - 1].bytes / 8;
    blocks[block_count - 1].seed = next_seed++;
    MUST(launch_on(stream = new_stream(), spin, milliseconds * 1000000));
    void *arguments[] = {&address, &words, &blocks[block_count - 1].seed};
    MUST(cuLaunchKernel(fill, 256, 1, 1, 256, 1, 1, 0, stream, arguments, NULL));
}

static void *wait_for_stream(void *unused) {
    MUST(cuCtxSetCurrent(context) || cuStreamSynchronize(stream));
    return unused;
}

static void *load_library(void *path) { return dlopen(path, RTLD_NOW); }

static void begin_capture(void) {
    MUST(cuStreamBeginCapture_v2(stream = new_stream(), 2));
    MUST(cuMemAlloc_v2(&captured, 16 * MIB) || launch_on(stream, increment, captured));
}

static u64 replay(void) {
    launch(fill, 1, 1, captured, 1, 0, 0);
    MUST(cuGraphInstantiateWithFlags(&graph, graph, 0));
    MUST(cuCtxSynchronize() || cuGraphLaunch(graph, stream) || cuStreamSynchronize(stream));
    return read_word(captured);
}

static u64 wrong_words(void) {
    launch(fill, 1, 1, scratch, 1, 0, 0);
    for (int i = 0; i < block_count; i++)
        launch(count_wrong, 256, 256, blocks[i].address, blocks[i].bytes / 8, blocks[i].seed, scratch);
    u64 wrong = read_word(scratch);
    for (u64 at = 0; pinned && at < 16 * MIB; at += 4096) wrong += pinned[at] != 7;
    return wrong;
}

static void *count(void *argument) {
    struct Worker *self = argument;
    MUST(cuCtxSetCurrent(context));
    while (!stopping) {
        launch(increment, 1, 1, self->counter, 0, 0, 0);
        if (++self->done % 16 == 0) MUST(cuCtxSynchronize() || usleep(200));
    }
    return NULL;
}

// Maps and unmaps beside the driver's reservations. A canary dies if anyone maps over memory not their own.
static void *churn(void *argument) {
    struct Worker *self = argument;
    for (u64 round = 1; !stopping; round++) {
        u64 bytes = (round % 5 + 1) * 2 * MIB;
        u64 *canary = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        for (u64 at = 0; at < bytes; at += 2 * MIB) canary[at / 8] = round;
        usleep(100);
        for (u64 at = 0; at < bytes; at += 2 * MIB) MUST(canary[at / 8] != round);
        MUST(munmap(canary, bytes));
        self->done++;
    }
    return NULL;
}

static void *reserve(void *argument) {
    struct Worker *self = argument;
    for (u64 wish = 0; !stopping; self->done++) {
        MUST(cuMemAddressReserve(&wish, 32 * MIB, 0, wish, 0));
        usleep(100);
        MUST(cuMemAddressFree(wish, 32 * MIB));
    }
    return NULL;
}

// As a watchdog: it asks, and gives the GPU no work.
static void *watch(void *argument) {
    struct Worker *self = argument;
    MUST(cuCtxSetCurrent(context));
    for (size_t free_bytes, total; !stopping; self->done++) {
        MUST(cuCtxGetDevice(&(int){0}) || cuStreamQuery(stream) % 600 || cuMemGetInfo_v2(&free_bytes, &total) || !total);
        usleep(1000);
    }
    return NULL;
}

static void start_worker(void *(*body)(void *)) {
    struct Worker *worker = &workers[worker_count++];
    *worker = (struct Worker){.counter = body == count ? zeroed_word() : 0};
    MUST(pthread_create(&worker->thread, NULL, body, worker));
}

// Returns how many workers did nothing, or have a counter that differs from their launches.
static u64 stop_workers(void) {
    u64 wrong = 0;
    stopping = 1;
    for (struct Worker *worker = workers; worker < workers + worker_count; worker++) {
        pthread_join(worker->thread, NULL);
        wrong += !worker->done || (worker->counter && read_word(worker->counter) != worker->done);
    }
    stopping = worker_count = 0;
    return wrong;
}

static void *run_long_kernel(void *milliseconds) {
    MUST(cuCtxSetCurrent(context));
    launch(spin, 1, 1, (u64)milliseconds * 1000000, 0, 0, 0);
    return NULL;
}

static void *keep_spinning(void *milliseconds) {
    while (!stopping) run_long_kernel(milliseconds);
    return NULL;
}

// A child that does not exec, as a data loader's worker.
static u64 fork_child(const char *fate) {
    int child = fork();
    if (child && strcmp(fate, "stays") && strcmp(fate, "zombie")) waitpid(child, NULL, 0);
    if (child) return child;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (!strcmp(fate, "stays")) pause();
    if (!strcmp(fate, "calls")) cuCtxSynchronize();
    exit(0);
}

// The child takes over the conversation, and the parent only waits.
static u64 become_child(void) {
    if (fork()) exit(wait(NULL) < 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    return getpid();
}

// A child that runs this program on its own stdin and stdout, which are named pipes.
static u64 spawn_child(char *self, const char *pipes) {
    int child = fork();
    if (child) return child;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    execl("/bin/sh", "sh", "-c", "exec \"$0\" <\"$1.in\" >\"$1.out\"", self, pipes, NULL);
    _exit(1);
}

static void print_ipc_handle(void) {
    IpcHandle handle;
    MUST(cuIpcGetMemHandle(&handle, blocks[0].address));
    for (size_t i = 0; i < sizeof handle; i++) printf("%02hhx", handle.bytes[i]);
}

static void import_ipc(const char *hex) {
    IpcHandle handle;
    for (size_t i = 0; i < sizeof handle; i++) sscanf(hex + 2 * i, "%2hhx", (unsigned char *)&handle.bytes[i]);
    // As the CUDA runtime finds it.
    int (*open_handle)(u64 *, IpcHandle, unsigned);
    MUST(cuGetProcAddress_v2("cuIpcOpenMemHandle", (void **)&open_handle, 12000, 0, NULL));
    MUST(open_handle(&shared, handle, 1));
}

// The mapping outlives the handle, as in NCCL.
static void import_vmm(void) {
    int descriptor;
    MUST(cuMemExportToShareableHandle(&descriptor, create_memory(2 * MIB, ON_DEVICE, 0), 1, 0));
    MUST(cuMemImportFromShareableHandle(&shared, (void *)(long)descriptor, 1) || close(descriptor));
    MUST(cuMemAddressReserve(&mapped_at, 2 * MIB, 0, 0, 0));
    MUST(cuMemMap(mapped_at, 2 * MIB, 0, shared, 0));
    MUST(cuMemRelease(shared));
}

// Kind 1 is device memory, and 2 is managed.
static void allocate_from_pool(int is_default, int kind) {
    void *pool;
    // Drivers before 580 lack this one.
    int (*get_default)(void **, int[2], int) = dlsym(RTLD_DEFAULT, "cuMemGetDefaultMemPool");
    MUST(is_default ? get_default(&pool, (int[2]){1, 0}, kind) : cuMemPoolCreate(&pool, (int[22]){kind, 0, 1}));
    MUST(cuMemAllocFromPoolAsync(&shared, MIB, pool, NULL));
}

// Leaves the GPU with less than one piece free. The pieces add up to more than a context.
static u64 pieces[2048];
static int piece_count;

static void fill_in_pieces(void) {
    size_t free_bytes, total;
    MUST(cuMemGetInfo_v2(&free_bytes, &total) || cuMemAlloc_v2(&shared, free_bytes - 2048 * MIB));
    while (piece_count < 2048 && !cuMemAlloc_v2(&pieces[piece_count], 2 * MIB)) piece_count++;
}

// A file in /dev/shm and a named semaphore, as Python's multiprocessing makes them.
static char shared_name[32], *shared_page;
static sem_t *semaphore;

static void share(void) {
    sprintf(shared_name, "/subject-%d", getpid());
    int file = shm_open(shared_name, O_RDWR | O_CREAT, 0600);
    MUST(ftruncate(file, 4096) || (semaphore = sem_open(shared_name, O_CREAT, 0600, 5)) == SEM_FAILED);
    strcpy(shared_page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), "shared");
}

// Changes both, and sees the change through their names.
static u64 wrong_shared(void) {
    int file = shm_open(shared_name, O_RDONLY, 0), count;
    char text[8] = "";
    shared_page[0] = 'S';
    MUST(sem_post(semaphore) || read(file, text, 7) != 7 || sem_getvalue(sem_open(shared_name, 0), &count));
    return strcmp(text, "Shared") || count != 6;
}

static void bind_at(const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    memcpy(address.sun_path, path, sizeof address.sun_path - 1);
    int listener = socket(AF_UNIX, SOCK_STREAM, 0);
    MUST(bind(listener, (void *)&address, sizeof address) || listen(listener, 1));
}

int main(int argc, char **argv) {
    (void)argc;
    setvbuf(stdout, NULL, _IOLBF, 0);
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    char line[512], lingers = 0;
    while (fgets(line, sizeof line, stdin)) {
        char verb[32] = "", word[400] = "";
        sscanf(line, "%31s %399s", verb, word);
        u64 number = strtoull(word, NULL, 10), answer = 0;
        size_t free_bytes, total;
        pthread_t thread;
#define ON(name) else if (!strcmp(verb, name))
        if (!strcmp(verb, "pid")) answer = getpid();
        ON("init") MUST(cuInit(0));
        ON("nvml") MUST(((int (*)(void))dlsym(dlopen("libnvidia-ml.so.1", RTLD_NOW), "nvmlInit_v2"))());
        ON("become-child") answer = become_child();
        ON("context") make_context(number);
        ON("peers") for (int i = 0; i < 2; i++) MUST(cuDevicePrimaryCtxRetain(&graph, i) || cuCtxEnablePeerAccess(graph, 0));
        ON("random") add_block(number, next_seed++);
        ON("weights") add_block(number, (u64)1 << 63 | next_seed++);
        ON("upload") answer = with_file(word, 0);
        ON("compare") answer = with_file(word, 1);
        ON("zeros") add_block(number, 0);
        ON("free") MUST(cuMemFree_v2(blocks[--block_count].address));
        ON("free-scratch") MUST(cuMemFree_v2(scratch));
        ON("refill") for (int i = 0; i < block_count; i++) fill_block(i, blocks[i].seed ? next_seed++ : 0);
        ON("flip") for (int i = 0; i < block_count; i++) fill_block(i, blocks[i].seed ? 0 : next_seed++);
        ON("refill-last") fill_block(block_count - 1, next_seed++);
        ON("toggle-bit") toggle_bit(number);
        ON("twin") add_block(blocks[block_count - 1].bytes, blocks[block_count - 1].seed);
        ON("own-vmm") add_vmm_block(number);
        ON("check") answer = wrong_words();
        ON("pin") { MUST(cuMemAllocHost_v2((void **)&pinned, 16 * MIB)); memset(pinned, 7, 16 * MIB); }
        ON("leave") { MUST(cuMemGetInfo_v2(&free_bytes, &total)); MUST(cuMemAlloc_v2(&shared, free_bytes - number)); }
        ON("count") while (number--) start_worker(count);
        ON("churn") { start_worker(churn); start_worker(churn); start_worker(reserve); }
        ON("watch") { stream = new_stream(); start_worker(watch); }
        ON("stop") answer = stop_workers();
        ON("spin") MUST(pthread_create(&thread, NULL, run_long_kernel, (void *)number) || usleep(100000));
        ON("keep-spinning") MUST(pthread_create(&thread, NULL, keep_spinning, (void *)number));
        ON("queue-spin") queue_spin(number);
        ON("wait-for-spin") { queue_spin(number); MUST(pthread_create(&thread, NULL, wait_for_stream, NULL) || usleep(100000)); }
        ON("sync") MUST(cuCtxSynchronize());
        ON("begin-capture") begin_capture();
        ON("capture-more") MUST(launch_on(stream, increment, captured));
        ON("end-capture") MUST(cuStreamEndCapture(stream, &graph));
        ON("replay") answer = replay();
        ON("load") MUST(pthread_create(&thread, NULL, load_library, strdup(word)) || usleep(200000));
        ON("choose") MUST(setenv("CUWAKE_ENGINE", word, 1));
        ON("share") share();
        ON("check-shared") answer = wrong_shared();
        ON("unshare") MUST(shm_unlink(shared_name) || sem_unlink(shared_name));
        ON("io-uring") answer = syscall(SYS_io_uring_setup, 1, (char[120]){0}) < 0 ? errno : 0;
        ON("undumpable") MUST(syscall(SYS_userfaultfd, 0) < 0);
        ON("linger") lingers = 1;
        ON("bind") bind_at(word);
        ON("fork") answer = fork_child(word);
        ON("spawn") answer = spawn_child(argv[0], word);
        ON("hold-malloc") MUST(pthread_create(&thread, NULL, dlsym(RTLD_DEFAULT, "hold_malloc"), NULL) || usleep(50000));
        ON("export") { print_ipc_handle(); puts(""); continue; }
        ON("rdma") MUST(cuMemGetHandleForAddressRange(&(int){0}, last_block(), 2 * MIB, 1, 0));
        ON("import-ipc") import_ipc(word);
        ON("close-ipc") MUST(cuIpcCloseMemHandle(shared));
        ON("import-vmm") import_vmm();
        ON("close-vmm") MUST(cuMemUnmap(mapped_at, 2 * MIB));
        ON("managed") MUST(cuMemAllocManaged(&shared, MIB, 1));
        ON("give-back") MUST(cuMemFree_v2(shared));
        ON("close-managed") MUST(cuMemFree_v2(shared));
        ON("managed-variable") MUST(cuModuleLoadData(&(void *){0}, ".global .attribute(.managed) .u32 counter;"));
        ON("from-new-pool") allocate_from_pool(0, number);
        ON("from-default-pool") allocate_from_pool(1, number);
        ON("import-vulkan") MUST(cuImportExternalMemory(&shared, NULL));
        ON("close-vulkan") MUST(cuDestroyExternalMemory(shared));
        ON("import-opengl") MUST(cuGraphicsGLRegisterBuffer(&shared, 1, 0));
        ON("close-opengl") MUST(cuGraphicsUnregisterResource(shared));
        ON("open") MUST((shared = open(word, O_RDONLY | O_CREAT, 0600)) == (u64)-1);
        ON("map") MUST(mmap(NULL, 1, PROT_READ, MAP_PRIVATE, open(word, O_RDONLY), 0) == MAP_FAILED);
        ON("close") MUST(close(shared));
        ON("extra-context") MUST(cuCtxCreate_v2(&(void *){0}, 0, number) || cuCtxSetCurrent(context));
        ON("retain") MUST(cuDevicePrimaryCtxRetain(&context, 0));
        ON("release") MUST(cuDevicePrimaryCtxRelease_v2(0));
        ON("reset") MUST(cuDevicePrimaryCtxReset_v2(0));
        ON("forget-blocks") block_count = 0;
        ON("try-allocate") answer = cuMemAlloc_v2(&shared, number);
        ON("fill-in-pieces") fill_in_pieces();
        ON("free-piece") MUST(!piece_count || cuMemFree_v2(pieces[--piece_count]));
        ON("multicast") MUST(cuMulticastCreate(&shared, NULL));
        ON("close-multicast") MUST(cuMemRelease(shared));
        else MUST(printf("unknown request %s", line));
        printf("%lu\n", answer);
    }
    return lingers && pause();
}
