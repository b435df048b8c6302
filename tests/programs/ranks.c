// usage: ranks COUNT GPUS vmm|host|legacy DEPTH MIB
// Starts COUNT ranks, each with MIB of data of its own. They queue DEPTH collectives between waits, and each
// collective really waits for every rank. It prints the ranks' pids, then answers each line on stdin with one.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "kernels.h"
#include "passing.h"

enum { MOST = 8 };

static struct Board {
    pthread_barrier_t barrier;
    // Ranks go on to the last step, and answer each check once.
    atomic_ulong last_step, checks;
    struct { atomic_int pid; atomic_ulong step, checks; IpcHandle handle; } ranks[MOST];
} *board;
static int count, rank, device;
static u64 data, data_bytes, total;
// Each rank's buffer has a counter for each rank, which only that one increments.
static u64 buffers[MOST];

static void share_buffers(const char *how) {
    int is_legacy = !strcmp(how, "legacy"), descriptor;
    u64 handle = 0, from;
    if (is_legacy) MUST(cuMemAlloc_v2(&buffers[rank], 4096) || cuIpcGetMemHandle(&board->ranks[rank].handle, buffers[rank]));
    else buffers[rank] = map_memory(handle = create_memory(2 * MIB, strcmp(how, "host") ? ON_DEVICE : ON_HOST, device), 2 * MIB, device);
    launch(fill, 1, 1, buffers[rank], MOST, 0, 0);
    MUST(cuCtxSynchronize());
    pthread_barrier_wait(&board->barrier);
    for (int step = 1; step < count; step++) {
        int peer = (rank + step) % count;
        if (is_legacy) {
            MUST(cuIpcOpenMemHandle_v2(&buffers[peer], board->ranks[peer].handle, 1));
            continue;
        }
        MUST(cuMemExportToShareableHandle(&descriptor, handle, 1, 0));
        send_descriptor(board->ranks[peer].pid, descriptor, rank);
        close(descriptor);
        u64 imported;
        MUST(cuMemImportFromShareableHandle(&imported, (void *)(long)(descriptor = receive_descriptor(&from)), 1));
        buffers[from] = map_memory(imported, 2 * MIB, device);
        MUST(close(descriptor) || cuMemRelease(imported));
    }
    pthread_barrier_wait(&board->barrier);
}

// On a thread of its own, since the other may be waiting for a rank that has died.
static void *answer_checks(void *unused) {
    MUST(cuCtxSetCurrent(context));
    for (u64 seed = rank + 1;; seed += MOST) {
        launch(fill, 256, 256, data, data_bytes / 8, seed, 0);
        read_word(data);
        u64 answered = ++board->ranks[rank].checks;
        while (board->checks < answered) usleep(1000);
        MUST(wrong_words_in(data, data_bytes, seed, total) != 0);
    }
    return unused;
}

static void run_rank(const char *how, u64 depth) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    open_inbox();
    board->ranks[rank].pid = getpid();
    open_device(device);
    MUST(cuMemAlloc_v2(&data, data_bytes) || cuMemAlloc_v2(&total, 8));
    share_buffers(how);
    MUST(pthread_create(&(pthread_t){0}, NULL, answer_checks, NULL));
    void *stream = new_stream();
    for (u64 step = 0;; board->ranks[rank].step = step) {
        while (step >= board->last_step) usleep(1000);
        for (u64 end = step + depth; step < end; step++) {
            for (int peer = 0; peer < count; peer++) MUST(launch_on(stream, increment, buffers[peer] + 8 * rank));
            for (int peer = 0; peer < count; peer++) MUST(cuStreamWaitValue64_v2(stream, buffers[rank] + 8 * peer, step + 1, 0));
            // Ranks are seldom in step.
            if (rand_r(&(unsigned){step * MOST + rank}) % 4 == 0) usleep(300);
        }
        MUST(cuStreamSynchronize(stream));
        for (int peer = 0; peer < count; peer++) MUST(read_word(buffers[rank] + 8 * peer) - step > (peer != rank));
    }
}

static int is_alive(int rank) { return waitpid(board->ranks[rank].pid, NULL, WNOHANG) == 0; }

// Returns how many ranks are alive, once each of those has found its data whole.
static int check(void) {
    int alive = 0;
    u64 asked = ++board->checks;
    for (int rank = 0; rank < count; rank++) {
        while (board->ranks[rank].checks <= asked && is_alive(rank)) usleep(1000);
        alive += is_alive(rank);
    }
    return alive;
}

static void reach(u64 step) {
    for (int rank = 0; rank < count; rank++)
        while (board->ranks[rank].step < step) MUST(!is_alive(rank) || usleep(1000));
}

int main(int argc, char **argv) {
    MUST(argc != 6 || (count = atoi(argv[1])) > MOST);
    setvbuf(stdout, NULL, _IOLBF, 0);
    u64 depth = atoi(argv[4]);
    data_bytes = atoi(argv[5]) * MIB;
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t shared;
    MUST(pthread_barrierattr_init(&shared) || pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED));
    MUST(pthread_barrier_init(&board->barrier, &shared, count));
    for (rank = 0; rank < count; rank++) {
        device = rank % atoi(argv[2]);
        if (!fork()) run_rank(argv[3], depth);
    }
    for (rank = 0; rank < count; rank++)
        while (!board->ranks[rank].checks) usleep(1000);
    for (rank = 0; rank < count; rank++) printf("%d%c", board->ranks[rank].pid, rank + 1 < count ? ' ' : '\n');

    char line[32];
    while (fgets(line, sizeof line, stdin)) {
        // No rank is more than one round ahead of another.
        u64 soon = board->ranks[0].step + 3 * depth, answer = 0;
        if (!strcmp(line, "go\n")) { board->last_step = -1; reach(soon); }
        else if (!strcmp(line, "rest\n")) { board->last_step = soon; reach(soon); }
        else if (!strcmp(line, "survivors\n")) answer = check();
        else MUST(printf("unknown request %s", line));
        printf("%lu\n", answer);
    }
    return 0;
}
