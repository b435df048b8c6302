// The packing that src/abi/packing.rs defines. scripts/build-ptx.sh turns this into packing.ptx.
//
// The loops stay rolled, since the driver compiles this in every process. None uses local memory, which a launch on
// a full GPU could not get.

typedef unsigned long long u64;
typedef unsigned u32;

constexpr u32 TILE = 32 << 10, TILES = 64, LANES = 512, WORDS = TILE / 4, ROWS = WORDS / LANES;
constexpr u32 FORMS = 4, ESCAPE = 7, ALIGNMENT = 64, LONGEST = TILE - TILE / 16;

__device__ u32 mask(u32 bits) { return (1u << bits) - 1; }

struct Tile {
    u32 length, base, width, mantissa;

    __device__ Tile(u32 word) : length(word & 0xffff), base(word >> 16 & 0xff) {
        width = word >> 25 & 1 ? 8 : 16;
        mantissa = 0x23a7 >> (word >> 24 & 3) * 4 & 15;
    }
    __device__ u32 exponent(u32 value) const { return (value & mask(width - 1)) >> mantissa; }
    __device__ u32 code(u32 value) const { return min(exponent(value) - base, ESCAPE); }
    __device__ u32 packed_width() const { return mantissa + 4; }
    __device__ u32 packed_bytes() const { return packed_width() * (width == 8 ? TILE / 8 : TILE / 16); }
};

// The sum over the lanes before this one.
__device__ u32 sum_before(u32 count) {
    __shared__ u32 of_warps[LANES / 32];
    u32 sum = count;
    for (u32 step = 1; step < 32; step *= 2) {
        u32 other = __shfl_up_sync(~0u, sum, step);
        if (threadIdx.x % 32 >= step) sum += other;
    }
    __syncthreads();
    if (threadIdx.x % 32 == 31) of_warps[threadIdx.x / 32] = sum;
    __syncthreads();
#pragma unroll 1
    for (u32 warp = 0; warp < threadIdx.x / 32; warp++) sum += of_warps[warp];
    return sum - count;
}

// Of this lane. `bits` gains every bit that is set in its words.
__device__ u32 count_escapes(Tile tile, const u32 *plain, u32 &bits) {
    u32 count = 0;
#pragma unroll 4
    for (u32 row = 0; row < ROWS; row++) {
        const u32 word = plain[row * LANES + threadIdx.x];
        bits |= word;
        count += (tile.code(word) == ESCAPE) + (tile.code(word >> 16) == ESCAPE);
        if (tile.width == 8) count += (tile.code(word >> 8) == ESCAPE) + (tile.code(word >> 24) == ESCAPE);
    }
    return count;
}

// Reads this lane's string of bits, a value at a time.
struct Reader {
    const u32 *next;
    u64 bits = 0;
    u32 count = 0;

    __device__ u32 take(u32 width) {
        if (count < width) bits |= (u64)*next << count, count += 32, next += LANES;
        const u32 value = bits & mask(width);
        bits >>= width, count -= width;
        return value;
    }
};

// Gives `use` the index and the value of each of this lane's words. All lanes must call it.
template <class Use> __device__ void decode(Tile tile, const u32 *packed, Use use) {
    Reader counting{packed + threadIdx.x}, reader = counting;
    u32 escapes = 0;
#pragma unroll 1
    for (u32 done = 0; done < ROWS * 32; done += tile.width)
        escapes += counting.take(tile.packed_width()) >> (tile.mantissa + 1) == ESCAPE;
    u32 escape = tile.packed_bytes() + sum_before(escapes);
#pragma unroll 1
    for (u32 row = 0; row < ROWS; row++) {
        u32 word = 0;
#pragma unroll 1
        for (u32 shift = 0; shift < 32; shift += tile.width) {
            const u32 value = reader.take(tile.packed_width()), rest = value >> tile.mantissa;
            u32 exponent = tile.base + (rest >> 1);
            if (rest >> 1 == ESCAPE) exponent = escape < tile.length ? ((const unsigned char *)packed)[escape++] : 0;
            word |= ((rest & 1) << (tile.width - 1) | exponent << tile.mantissa | (value & mask(tile.mantissa))) << shift;
        }
        use(row * LANES + threadIdx.x, word);
    }
}

__device__ void copy(void *to, const void *from, u32 bytes) {
#pragma unroll 4
    for (u32 at = threadIdx.x; at < bytes / 16; at += LANES) ((uint4 *)to)[at] = ((const uint4 *)from)[at];
}

static __device__ void copy_by_grid(uint4 *__restrict__ to, const uint4 *__restrict__ from, u64 bytes) {
#pragma unroll 1
    for (u32 at = blockIdx.x * LANES + threadIdx.x; at < bytes / 16; at += gridDim.x * LANES) to[at] = from[at];
}

// Copies a block's bytes, packed or not, from host memory. Any grid will do.
extern "C" __global__ void __launch_bounds__(LANES) upload(uint4 *__restrict__ to, const uint4 *__restrict__ from, u64 bytes) {
    copy_by_grid(to, from, bytes);
}

constexpr u32 MOST_UPLOADS = 128;

// The same for several blocks, with no pause between them. The list has the three arguments of each.
extern "C" __global__ void __launch_bounds__(LANES) upload_all(const u64 *list, u64 count) {
    __shared__ u64 uploads[3 * MOST_UPLOADS];
    if (threadIdx.x < 3 * count) uploads[threadIdx.x] = list[threadIdx.x];
    __syncthreads();
#pragma unroll 1
    for (const u64 *it = uploads; it < uploads + 3 * count; it += 3) copy_by_grid((uint4 *)it[0], (const uint4 *)it[1], it[2]);
}

// Writes a layout for each block. The grid is TILES for each.
extern "C" __global__ void __launch_bounds__(LANES) measure(const u64 *blocks, u64, u32 *layouts) {
    const u32 *plain = (const u32 *)blocks[blockIdx.x / TILES] + blockIdx.x % TILES * WORDS;
    const u32 sample = plain[threadIdx.x / 32 * LANES + threadIdx.x];
    __shared__ u32 counts[FORMS][256 + ESCAPE], best;
    for (u32 at = threadIdx.x; at < FORMS * (256 + ESCAPE); at += LANES) (&counts[0][0])[at] = 0;
    if (threadIdx.x == 0) best = ~0u;
    __syncthreads();
    for (u32 form = 0; form < FORMS; form++) {
        const Tile tile(form << 24);
        for (u32 shift = 0; shift < 32; shift += tile.width) atomicAdd(&counts[form][tile.exponent(sample >> shift)], 1);
    }
    __syncthreads();
    for (u32 choice = threadIdx.x; choice < FORMS * 256; choice += LANES) {
        const Tile tile(choice << 16);
        u32 escapes = LANES * (tile.width == 8 ? 4 : 2);
        for (u32 code = 0; code < ESCAPE; code++) escapes -= counts[choice / 256][tile.base + code];
        const u32 length = tile.packed_bytes() + escapes * ROWS;
        if (length <= LONGEST) atomicMin(&best, length << 10 | choice);
    }
    __syncthreads();

    u32 found = TILE;
    if (best != ~0u) {
        const u32 choice = (best & mask(10)) << 16;
        u32 bits = 0, escapes = count_escapes(Tile(choice), plain, bits);
        // The last lane has the whole tile's.
        escapes += sum_before(escapes);
        const u32 length = (Tile(choice).packed_bytes() + escapes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
        if (length <= LONGEST) found = choice | length;
        if (!__syncthreads_or(bits != 0)) found = 0;
    }
    if (threadIdx.x == LANES - 1) layouts[blockIdx.x] = found;
}

// Packs one block, usually into host memory. The grid is TILES. Each tile is unpacked again, and `is_wrong` is set
// unless that gives the same words.
extern "C" __global__ void __launch_bounds__(LANES) pack(const u32 *block, const u32 *layout, char *out, u32 *is_wrong) {
    __shared__ __align__(16) u32 packed[WORDS];
    __shared__ u32 own, offset;
    const u32 word = threadIdx.x < TILES ? layout[threadIdx.x] : 0, before = sum_before(Tile(word).length);
    if (threadIdx.x == blockIdx.x) own = word, offset = before;
    __syncthreads();
    const Tile tile(own);
    const u32 *plain = block + blockIdx.x * WORDS;
    if (tile.length == TILE) return copy(out + offset, plain, TILE);

    u32 bits = 0, escape = tile.packed_bytes();
    for (u32 at = escape / 4 + threadIdx.x; at < tile.length / 4; at += LANES) packed[at] = 0;
    escape += sum_before(count_escapes(tile, plain, bits));
    if (tile.length == 0) {
        if (bits) *is_wrong = 1;
        return;
    }
    u64 string = 0;
    u32 count = 0, next = threadIdx.x;
#pragma unroll 1
    for (u32 row = 0; row < ROWS; row++) {
        const u32 values = plain[row * LANES + threadIdx.x];
#pragma unroll 1
        for (u32 shift = 0; shift < 32; shift += tile.width) {
            const u32 value = values >> shift, sign = value >> (tile.width - 1) & 1, code = tile.code(value);
            if (code == ESCAPE && escape < tile.length) ((unsigned char *)packed)[escape++] = tile.exponent(value);
            string |= (u64)((code << 1 | sign) << tile.mantissa | (value & mask(tile.mantissa))) << count;
            count += tile.packed_width();
            if (count >= 32) packed[next] = string, next += LANES, string >>= 32, count -= 32;
        }
    }
    __syncthreads();
    copy(out + offset, packed, tile.length);
    decode(tile, packed, [&](u32 at, u32 value) {
        if (value != plain[at]) *is_wrong = 1;
    });
}

// Takes pairs of a block and its packed bytes, which may lie at its own start. The grid is one for each.
extern "C" __global__ void __launch_bounds__(LANES) unpack(const u64 *pairs, u64, const u32 *layouts) {
    __shared__ __align__(16) u32 packed[WORDS];
    __shared__ u32 words[TILES], offsets[TILES];
    u32 *block = (u32 *)pairs[2 * blockIdx.x];
    const u32 *source = (const u32 *)pairs[2 * blockIdx.x + 1];
    const u32 word = threadIdx.x < TILES ? layouts[blockIdx.x * TILES + threadIdx.x] : 0;
    const u32 before = sum_before(Tile(word).length);
    if (threadIdx.x < TILES) words[threadIdx.x] = word, offsets[threadIdx.x] = before;
#pragma unroll 1
    for (u32 index = TILES; index--;) {
        __syncthreads();
        const Tile tile(words[index]);
        u32 *plain = block + index * WORDS;
        copy(packed, source + offsets[index] / 4, tile.length);
        __syncthreads();
        if (tile.length == TILE) copy(plain, packed, TILE);
        else if (tile.length > 0) decode(tile, packed, [&](u32 at, u32 value) { plain[at] = value; });
        else for (u32 at = threadIdx.x; at < WORDS; at += LANES) plain[at] = 0;
    }
}
