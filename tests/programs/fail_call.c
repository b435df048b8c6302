// usage: fail_call NUMBER ERRNO once|onwards ,PID,PID, COMMAND...
// Runs a command and fails its NUMBERth system call that reaches outside it, counted over all its threads. It prints
// "failed a call" if there was one. The C library's files, and those in /proc of other processes than those PIDs,
// are not counted.
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stddef.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "driver.h"

static const int CALLS[] = {
    SYS_openat,  SYS_read,     SYS_write,      SYS_statx,      SYS_newfstatat, SYS_getdents64, SYS_readlinkat,
    SYS_socket,  SYS_connect,  SYS_sendto,     SYS_recvfrom,   SYS_getsockopt, SYS_flock,      SYS_mkdirat,
    SYS_linkat,  SYS_unlinkat, SYS_renameat2,  SYS_ftruncate,  SYS_fsync,      SYS_fdatasync,  SYS_syncfs,
    SYS_clone3,  SYS_pwrite64, SYS_renameat,
#ifdef SYS_open
    SYS_open,    SYS_readlink, SYS_mkdir,      SYS_unlink,     SYS_rename,
#endif
};
enum { COUNT = sizeof CALLS / sizeof *CALLS };

static int listen_to_own_calls(void) {
    struct sock_filter filter[COUNT + 3] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr))};
    for (int i = 0; i < COUNT; i++)
        filter[1 + i] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, CALLS[i], COUNT - i, 0);
    filter[COUNT + 1] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
    filter[COUNT + 2] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF);
    MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    return syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER,
                   &(struct sock_fprog){COUNT + 3, filter});
}

static int is_of_interest(const char *path, const char *pids) {
    char wanted[16];
    int pid;
    if (sscanf(path, "/proc/%d/", &pid) == 1) return sprintf(wanted, ",%d,", pid) && strstr(pids, wanted);
    return strcmp(path, "/") && (!strstr(path, ".so") || strstr(path, "libcuda") || strstr(path, "libnvidia"));
}

// An open decides for the thread's reads that follow it, and a run of reads counts as one.
static int is_counted(const struct seccomp_notif *call, const char *pids) {
    static struct { char is_skipping, has_just_read; } threads[1024];
    typeof(*threads) *thread = &threads[call->pid % 1024];
    int number = call->data.nr, repeats = number == SYS_read && thread->has_just_read;
    thread->has_just_read = number == SYS_read;
    if (number == SYS_openat) {
        char path[256] = "";
        struct iovec ours = {path, sizeof path - 1}, theirs = {(void *)call->data.args[1], sizeof path - 1};
        process_vm_readv(call->pid, &ours, 1, &theirs, 1, 0);
        thread->is_skipping = !is_of_interest(path, pids);
    }
    // The loader takes a directory that it once failed to stat for absent, which no program can tell from the truth.
    int is_on_that_file = number == SYS_openat || number == SYS_read || number == SYS_newfstatat ||
                          (number == SYS_statx && (int)call->data.args[0] >= 0);
    return !repeats && !(is_on_that_file && thread->is_skipping) && !(number == SYS_write && call->data.args[0] <= 2);
}

int main(int argc, char **argv) {
    (void)argc;
    int number = atoi(argv[1]), error = atoi(argv[2]), goes_on = !strcmp(argv[3], "onwards"), status, seen = 0;
    // The child shares our descriptors until its exec, so the listener is ours too, at the lowest free number.
    int listener = dup(0);
    close(listener);
    int child = syscall(SYS_clone, CLONE_FILES | CLONE_VFORK | SIGCHLD, 0, 0, 0, 0);
    if (!child) {
        if (listen_to_own_calls() == listener) execv(argv[5], argv + 5);
        _exit(125);
    }
    struct pollfd watched[] = {{listener, POLLIN, 0}, {syscall(SYS_pidfd_open, child, 0), POLLIN, 0}};
    while (poll(watched, 2, -1) > 0 && !watched[1].revents) {
        struct seccomp_notif call = {0};
        if (!(watched[0].revents & POLLIN) || ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call)) continue;
        int fails = is_counted(&call, argv[4]) && (++seen == number || (goes_on && seen > number));
        struct seccomp_notif_resp reply = {call.id, 0, fails ? -error : 0, fails ? 0 : SECCOMP_USER_NOTIF_FLAG_CONTINUE};
        ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &reply);
    }
    waitpid(child, &status, 0);
    if (seen >= number) puts("failed a call");
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}
