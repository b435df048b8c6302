// The digest that src/abi/digest.rs defines. scripts/build-ptx.sh turns this into digest.ptx.

typedef unsigned long long u64;

constexpr int THREADS = 512, WARPS = THREADS / 32, ROWS = 256, PASSES = 4, WORDS = PASSES + 1;
// Blocks that share each load of the key, which would otherwise double the traffic from the cache.
constexpr int TOGETHER = 2;

__device__ u64 nh(uint4 data, uint4 key) {
    return (u64)(data.x + key.x) * (data.y + key.y) + (u64)(data.z + key.z) * (data.w + key.w);
}

// Writes a finding for each of `count` blocks. The grid is count / TOGETHER, rounded up.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
digest(const u64 *blocks, u64 count, const uint4 *key, u64 *findings) {
    const u64 first = (u64)blockIdx.x * TOGETHER;
    const uint4 *data[TOGETHER];
    for (int b = 0; b < TOGETHER; b++) data[b] = (const uint4 *)blocks[min(first + b, count - 1)] + threadIdx.x;
    key += threadIdx.x;

    u64 sums[TOGETHER][PASSES] = {};
    unsigned bits[TOGETHER] = {};
    uint4 keys[PASSES];
    for (int pass = 1; pass < PASSES; pass++) keys[pass] = __ldg(key + (pass - 1) * THREADS);
#pragma unroll 4
    for (int row = 0; row < ROWS; row++) {
        for (int pass = 1; pass < PASSES; pass++) keys[pass - 1] = keys[pass];
        keys[PASSES - 1] = __ldg(key + (row + PASSES - 1) * THREADS);
        for (int b = 0; b < TOGETHER; b++) {
            uint4 words = __ldcs(data[b] + row * THREADS);
            bits[b] |= words.x | words.y | words.z | words.w;
            for (int pass = 0; pass < PASSES; pass++) sums[b][pass] += nh(words, keys[pass]);
        }
    }

    __shared__ u64 partial[TOGETHER * WORDS][WARPS];
    for (int b = 0; b < TOGETHER; b++)
        for (int word = 0; word < WORDS; word++) {
            u64 sum = word < PASSES ? sums[b][word] : bits[b] != 0;
            for (int step = 16; step; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
            if (threadIdx.x % 32 == 0) partial[b * WORDS + word][threadIdx.x / 32] = sum;
        }
    __syncthreads();
    if (threadIdx.x < TOGETHER * WORDS && first + threadIdx.x / WORDS < count) {
        u64 sum = 0;
        for (int warp = 0; warp < WARPS; warp++) sum += partial[threadIdx.x][warp];
        findings[first * WORDS + threadIdx.x] = threadIdx.x % WORDS < PASSES ? sum : sum != 0;
    }
}
