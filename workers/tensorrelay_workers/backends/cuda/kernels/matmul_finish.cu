// Applies the scales and scalars to a slab of sums that cuBLAS has left in `lhs`. A slab is small enough to be
// indexed in 32 bits.
KERNEL matmul_finish(const Args a) {
    const u32 m = (u32)a.m, n = (u32)a.n, count = (u32)a.batches * m * n;
    for (u32 i = blockIdx.x * THREADS + threadIdx.x; i < count; i += gridDim.x * THREADS) {
        const u32 column = i % n, row = i / n % m;
        const Matrices in = matrices(a, i / n / m);
        finish(a, in, row, column, (SUM)in.lhs[row * a.lhs_row + column]);
    }
}
