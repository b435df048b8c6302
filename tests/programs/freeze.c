// usage: freeze PID THREAD
// Stops every thread of a process but one, as CRIU does, until stdin closes.
#define _GNU_SOURCE
#include <dirent.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

#include "driver.h"

int main(int argc, char **argv) {
    (void)argc;
    char path[64];
    snprintf(path, sizeof path, "/proc/%s/task", argv[1]);
    DIR *tasks = opendir(path);
    for (struct dirent *task; (task = readdir(tasks));) {
        int thread = atoi(task->d_name);
        if (!thread || thread == atoi(argv[2]) || ptrace(PTRACE_SEIZE, thread, 0, 0)) continue;
        MUST(ptrace(PTRACE_INTERRUPT, thread, 0, 0) || waitpid(thread, NULL, __WALL) != thread);
    }
    puts("frozen");
    fflush(stdout);
    return getchar() != EOF;
}
