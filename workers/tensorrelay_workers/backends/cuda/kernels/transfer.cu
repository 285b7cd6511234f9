// Scatters a dense chunk into a strided tensor, or gathers one from it.
struct Args {
    void *tensor, *chunk;
    i64 first, count, itemsize, inward;
    Axes<1> axes;
};

template <typename T> INLINE void move(const Args &a, i64 in_tensor, i64 in_chunk) {
    T *strided = (T *)a.tensor + in_tensor, *dense = (T *)a.chunk + in_chunk;
    if (a.inward) *strided = *dense;
    else *dense = *strided;
}

KERNEL transfer(const Args a) {
    for (i64 i = (i64)blockIdx.x * THREADS + threadIdx.x; i < a.count; i += (i64)gridDim.x * THREADS) {
        const i64 at = locate(a.axes, a.first + i).of[0];
        switch (a.itemsize) {
            case 1: move<u8>(a, at, i); break;
            case 2: move<u16>(a, at, i); break;
            case 4: move<u32>(a, at, i); break;
            case 8: move<u64>(a, at, i); break;
            default: move<Line<u64, 2>>(a, at, i);
        }
    }
}
