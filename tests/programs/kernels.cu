// The test programs' kernels. scripts/build-ptx.sh turns this into kernels.ptx.

#include "../../src/cli/bench/kernels.cu"

extern "C" __global__ void increment(u64 *counter) { atomicAdd(counter, 1); }

extern "C" __global__ void spin(u64 nanoseconds) {
    u64 start, now;
    asm volatile("mov.u64 %0, %globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
    while (now - start < nanoseconds);
}
