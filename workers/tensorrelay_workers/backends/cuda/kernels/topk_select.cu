// A block finds the best `keep` of one run, reading it once. Elements that beat the worst of the best so far
// go into a buffer, which is sorted and cut back when it fills. That soon becomes rare, and the rest is a scan.
constexpr int CAPACITY = MAX_KEEP + THREADS * ITEMS;

struct alignas(2 * sizeof(KEY)) Entry {
    KEY key;
    u32 position;
};

INLINE bool better(Entry x, Entry y) { return x.key > y.key || (x.key == y.key && x.position < y.position); }

// A bitonic sort, best first. It starts and ends with the whole block at a barrier.
INLINE void sort(Entry *entries, u32 count) {
    u32 size = 1;
    while (size < count) size *= 2;
    for (u32 i = count + threadIdx.x; i < size; i += blockDim.x) entries[i] = {0, 0xffffffffu};
    __syncthreads();
    for (u32 span = 2; span <= size; span *= 2)
        for (u32 gap = span / 2; gap; gap /= 2) {
            for (u32 pair = threadIdx.x; pair < size / 2; pair += blockDim.x) {
                const u32 low = 2 * pair - (pair & (gap - 1));
                const Entry x = entries[low], y = entries[low + gap];
                if (better(y, x) == !(low & span)) entries[low] = y, entries[low + gap] = x;
            }
            __syncthreads();
        }
}

INLINE Line<BITS, ITEMS> fetch(const Args &a, const BITS *run, i64 position, i64 length) {
    constexpr int WIDTH = 16 / sizeof(BITS);
    if (a.aligned) return load_some<ITEMS, WIDTH>(run + position, 1, length - position);
    return load_some<ITEMS, 1>(run + position * a.x_step, a.x_step, length - position);
}

KERNEL topk_select(const Args a) {
    __shared__ Entry entries[CAPACITY];
    __shared__ u32 filled;
    const i64 runs = tiles(a.n, a.run), round = blockDim.x * ITEMS;
    const u32 keep = (u32)a.keep, limit = (u32)lesser(MAX_KEEP, 2 * keep + blockDim.x);
    for (i64 task = blockIdx.x; task < a.rows * runs; task += gridDim.x) {
        const i64 row = task / runs, start = task % runs * a.run, length = lesser(a.run, a.n - start);
        const Offsets<3> at = locate(a.row_axes, row);
        const BITS *run = a.x + at.of[0] + start * a.x_step;
        if (threadIdx.x == 0) filled = 0;
        __syncthreads();

        bool has_bar = false;
        KEY bar = 0;
        Line<BITS, ITEMS> next = fetch(a, run, threadIdx.x * ITEMS, length);
        for (i64 done = 0; done < length; done += round) {
            const i64 position = done + threadIdx.x * ITEMS;
            const Line<BITS, ITEMS> items = next;
            next = fetch(a, run, position + round, length);
            bool crowded = false;
#pragma unroll
            for (int i = 0; i < ITEMS; i++) {
                // One that equals the bar loses to it, since the bar comes from an earlier round.
                const KEY key = key_of(a, items.at[i]);
                if (position + i < length && (!has_bar || key > bar)) {
                    const u32 slot = atomicAdd(&filled, 1u);
                    entries[slot] = {key, (u32)(position + i)};
                    crowded |= slot >= limit;
                }
            }
            // A vote, because a fast thread may add to `filled` again before a slow one has read it.
            if (__syncthreads_or(crowded) && done + round < length) {
                sort(entries, filled);
                has_bar = true;
                bar = entries[keep - 1].key;
                if (threadIdx.x == 0) filled = keep;
                __syncthreads();
            }
        }

        sort(entries, filled);
        for (u32 i = threadIdx.x; i < lesser(keep, length); i += blockDim.x)
            emit(a, row, at, start + entries[i].position, task % runs * keep + i);
        __syncthreads();
    }
}
