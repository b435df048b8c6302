// The kernels of `cuwake bench`. scripts/build-ptx.sh turns this into kernels.ptx.

typedef unsigned long long u64;

__device__ u64 noise(u64 seed, u64 index) {
    u64 mixed = ((seed << 32) + index) * 0x9E3779B97F4A7C15ull;
    return (mixed ^ mixed >> 31) * 0xBF58476D1CE4E5B9ull;
}

// A bf16 from a bell curve about zero, as a model's weights are: the sum of four dice.
__device__ u64 weight(u64 dice) {
    int sum = (dice & 0xffff) + (dice >> 16 & 0xffff) + (dice >> 32 & 0xffff) + (dice >> 48);
    return __float_as_uint((sum - 0x1fffe) / 2097152.0f) >> 16;
}

// Seed 0 is all zeros. Any other gives words that differ from place to place and from seed to seed: weights if its top
// bit is set, and else noise.
__device__ u64 pattern(u64 seed, u64 index) {
    if (seed >> 63 == 0) return seed ? noise(seed, index) : 0;
    u64 word = 0;
    for (int part = 0; part < 4; part++) word |= weight(noise(seed, 4 * index + part)) << 16 * part;
    return word;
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
