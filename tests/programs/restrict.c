// usage: restrict no-thp|no-mempolicy|no-populate|no-mremap|no-mincore|deaf-discard|one-cpu COMMAND...
// Runs a command in the kind of sandbox that a container or an older kernel makes.
#define _GNU_SOURCE
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stddef.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "driver.h"

// Makes a system call fail when (its argument & mask) == value.
static void deny(int call, int argument, unsigned mask, unsigned value, int error) {
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 4),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args) + 8 * argument),
        BPF_STMT(BPF_ALU | BPF_AND | BPF_K, mask),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof filter / sizeof *filter, filter};
    MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program));
}

int main(int argc, char **argv) {
    (void)argc;
    enum { POPULATE_WRITE = 23, MOVE_TO_FIXED = 2, DONTNEED = 4 };
    if (!strcmp(argv[1], "no-thp")) MUST(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0));
    if (!strcmp(argv[1], "no-mempolicy")) deny(SYS_mbind, 0, 0, 0, EPERM);
    // What the kernel answers for a hugetlb page that would raise SIGBUS.
    if (!strcmp(argv[1], "no-populate")) deny(SYS_madvise, 2, ~0u, POPULATE_WRITE, EFAULT);
    if (!strcmp(argv[1], "no-mremap")) deny(SYS_mremap, 3, MOVE_TO_FIXED, MOVE_TO_FIXED, EINVAL);
    if (!strcmp(argv[1], "no-mincore")) deny(SYS_mincore, 0, 0, 0, ENOSYS);
    // It succeeds and does nothing.
    if (!strcmp(argv[1], "deaf-discard")) deny(SYS_madvise, 2, ~0u, DONTNEED, 0);
    if (!strcmp(argv[1], "one-cpu")) {
        cpu_set_t one = {0};
        CPU_SET(sched_getcpu(), &one);
        MUST(sched_setaffinity(0, sizeof one, &one));
    }
    execvp(argv[2], argv + 2);
    return 127;
}
