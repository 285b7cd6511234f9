#define KERNEL extern "C" __global__ __launch_bounds__(THREADS) void
#define WHOLE_WARP 0xffffffffu

template <typename T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Line { T at[N]; };

INLINE i64 lesser(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 tiles(i64 extent, i64 size) { return (extent + size - 1) / size; }

// N neighbours, in aligned loads of up to WIDTH elements. Only a WIDTH of 1 allows a step other than 1.
template <int N, int WIDTH, typename T> INLINE Line<T, N> load(const T *first, i64 step) {
    constexpr int W = WIDTH < N ? WIDTH : N;
    Line<T, N> whole;
#pragma unroll
    for (int i = 0; i < N; i += W) {
        const Line<T, W> part = *(const Line<T, W> *)(first + (WIDTH == 1 ? i * step : i));
#pragma unroll
        for (int j = 0; j < W; j++) whole.at[i + j] = part.at[j];
    }
    return whole;
}

// The same at an edge: only `count` of them exist, and the rest read as zero.
template <int N, int WIDTH, typename T> INLINE Line<T, N> load_some(const T *first, i64 step, i64 count) {
    if (count >= N) return load<N, WIDTH>(first, step);
    Line<T, N> whole;
#pragma unroll
    for (int i = 0; i < N; i++) whole.at[i] = i < count ? first[i * step] : T(0);
    return whole;
}

template <int TENSORS> struct Offsets { i64 of[TENSORS]; };

template <int TENSORS> struct Axes {
    i64 rank;
    struct { i64 extent, stride[TENSORS]; } axis[MAX_RANK];
};

// Where each tensor has the element that comes at `index` in C order.
template <int TENSORS> INLINE Offsets<TENSORS> locate(const Axes<TENSORS> &axes, u64 index) {
    Offsets<TENSORS> offsets = {};
#pragma unroll 1
    for (int d = (int)axes.rank - 1; d >= 0; d--) {
        const u64 outer = d ? index / (u64)axes.axis[d].extent : 0;
        const i64 along = (i64)(index - outer * axes.axis[d].extent);
#pragma unroll
        for (int t = 0; t < TENSORS; t++) offsets.of[t] += along * axes.axis[d].stride[t];
        index = outer;
    }
    return offsets;
}
