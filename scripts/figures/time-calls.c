// Times the cheapest CUDA call and a kernel launch, to show what the open gate costs.
#include <time.h>

#include "../../tests/programs/kernels.h"

int cuCtxGetDevice(int *);

enum { CALLS = 500, ROUNDS = 400 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

int main(void) {
    open_device(0);
    void *stream = new_stream();
    int device;
    double best[2] = {1e18, 1e18};
    for (int round = 0; round < 2 * ROUNDS; round++) {
        double started = now();
        for (int i = 0; i < CALLS; i++) MUST(round % 2 ? launch_on(stream, spin, 0) : cuCtxGetDevice(&device));
        double each = (now() - started) / CALLS;
        if (each < best[round % 2]) best[round % 2] = each;
        MUST(cuStreamSynchronize(stream));
    }
    printf("cuCtxGetDevice %.0f ns, cuLaunchKernel %.0f ns (the best of %d rounds)\n", best[0], best[1], ROUNDS);
}
