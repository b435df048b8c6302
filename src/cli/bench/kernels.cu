// The kernels of `cuwake bench`. scripts/build-ptx.sh turns this into kernels.ptx.

typedef unsigned long long u64;

// Seed 0 is all zeros. Any other gives words that differ from place to place and from seed to seed.
__device__ u64 pattern(u64 seed, u64 index) {
    if (seed == 0) return 0;
    u64 mixed = ((seed << 32) + index) * 0x9E3779B97F4A7C15ull;
    return (mixed ^ mixed >> 31) * 0xBF58476D1CE4E5B9ull;
}

#define EACH_WORD(index, count) \
    _Pragma("unroll 1") for (u64 index = blockIdx.x * (u64)blockDim.x + threadIdx.x; index < count; \
                             index += gridDim.x * (u64)blockDim.x)

extern "C" __global__ void fill(u64 *words, u64 count, u64 seed) {
    EACH_WORD(index, count) words[index] = pattern(seed, index);
}

extern "C" __global__ void count_wrong(const u64 *words, u64 count, u64 seed, u64 *wrong) {
    u64 found = 0;
    EACH_WORD(index, count) found += words[index] != pattern(seed, index);
    if (found) atomicAdd(wrong, found);
}
