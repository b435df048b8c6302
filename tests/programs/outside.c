// usage: outside PID STEP...
// Calls the driver's checkpoint API on another process, as NVIDIA's command does, and prints each answer.
#include <string.h>

#include "driver.h"

int main(int argc, char **argv) {
    int pid = atoi(argv[1]);
    for (int i = 2; i < argc; i++) {
        u64 arguments[8] = {0};
        int state = -1;
        // On the simulated driver, one GPU of two. A real host has neither.
        char pair[32];
        memset(pair, 0x11, sizeof pair);
        u64 with_map[8] = {(u64)pair, 1};
        int code = !strcmp(argv[i], "lock")         ? cuCheckpointProcessLock(pid, arguments)
                   : !strcmp(argv[i], "checkpoint") ? cuCheckpointProcessCheckpoint(pid, arguments)
                   : !strcmp(argv[i], "restore")    ? cuCheckpointProcessRestore(pid, arguments)
                   : !strcmp(argv[i], "restore-with-bad-map") ? cuCheckpointProcessRestore(pid, with_map)
                   : !strcmp(argv[i], "unlock")     ? cuCheckpointProcessUnlock(pid, arguments)
                                                    : cuCheckpointProcessGetState(pid, &state);
        const char *states[] = {"running", "locked", "checkpointed", "failed"};
        if (state >= 0 && !code) printf("%s ", states[state]);
        else printf("%d ", code);
    }
    return 0;
}
