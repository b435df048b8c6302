// Uses the CUDA runtime. Says "ready" with a large allocation, and after a line on stdin how many things are wrong.
#include <cuda_runtime.h>

#include <cstdio>

const size_t BYTES = 1 << 30;

static size_t free_bytes() {
    size_t free = 0, total;
    cudaMemGetInfo(&free, &total);
    return free;
}

int main() {
    char *memory, last = 0;
    size_t at_first = free_bytes();
    int wrong = cudaMalloc(&memory, BYTES) || cudaDeviceReset() || free_bytes() < at_first - BYTES / 2;
    wrong += cudaMalloc(&memory, BYTES) || cudaMemset(memory, 7, BYTES);
    puts("ready");
    fflush(stdout);
    getchar();
    cudaPointerAttributes found;
    wrong += cudaPointerGetAttributes(&found, memory) || found.type != cudaMemoryTypeDevice;
    wrong += cudaMemcpy(&last, memory + BYTES - 1, 1, cudaMemcpyDeviceToHost) || last != 7 || cudaFree(memory);
    printf("%d\n", wrong);
}
