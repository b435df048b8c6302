// A preloaded allocator with a single lock. hold_malloc keeps that lock until SIGUSR1, like a thread that was
// frozen inside malloc, so that any other thread that allocates meanwhile hangs.
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <unistd.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t), __libc_free(void *);

static atomic_flag lock;
static atomic_int let_go;

static void take_turn(void) {
    while (atomic_flag_test_and_set(&lock)) sched_yield();
    atomic_flag_clear(&lock);
}

void *malloc(size_t size) { return take_turn(), __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return take_turn(), __libc_calloc(count, size); }
void *realloc(void *old, size_t size) { return take_turn(), __libc_realloc(old, size); }
void free(void *old) { take_turn(), __libc_free(old); }

static void on_signal(int signal) { let_go = signal; }

void *hold_malloc(void *unused) {
    signal(SIGUSR1, on_signal);
    while (atomic_flag_test_and_set(&lock)) sched_yield();
    while (!let_go) usleep(1000);
    atomic_flag_clear(&lock);
    return unused;
}
