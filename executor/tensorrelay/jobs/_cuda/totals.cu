// Each cluster's sums in float64, and after them its size, for each of `runs` runs of rows: (runs, k, dim + 1).
//
// A block takes one run, 32 clusters and 32 columns, and reads only the rows of those clusters, so the data is read
// once. Each lane adds its column into a table that no other thread touches, in the order of the rows. With no
// atomic addition, the bits depend on the shapes alone.
constexpr int WARP = 32, WARPS = THREADS / WARP;
constexpr int AHEAD = 8;  // The rows that a warp has on their way from memory at once.
constexpr unsigned ALL = 0xffffffffu;

__global__ void __launch_bounds__(THREADS)
totals(const DATA *x, const int32_t *labels, double *out, int64_t n, int64_t k, int64_t dim, int64_t runs) {
    __shared__ double sums[WARPS][WARP][WARP];
    __shared__ int64_t sizes[WARPS][WARP];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const int64_t across = (dim + WARP - 1) / WARP, down = (k + WARP - 1) / WARP;
    const int64_t column = blockIdx.x % across * WARP + lane, run = blockIdx.x / across / down;
    const int first = (int)(blockIdx.x / across % down * WARP);
    const int64_t length = (n + runs - 1) / runs, stop = (run + 1) * length < n ? (run + 1) * length : n;

    for (int cluster = 0; cluster < WARP; cluster++) sums[warp][cluster][lane] = 0;
    int64_t size = 0, top = run * length + warp * WARP;
    int next = top + lane < stop ? labels[top + lane] : -1;
    for (; top < stop; top += THREADS) {
        const unsigned own = (unsigned)(next - first);
        next = top + THREADS + lane < stop ? labels[top + THREADS + lane] : -1;
        for (unsigned rows = __ballot_sync(ALL, own < WARP); rows;) {
            DATA values[AHEAD];
            unsigned clusters[AHEAD];
#pragma unroll
            for (int i = 0; i < AHEAD; i++, rows &= rows - 1) {
                const int row = (__ffs(rows) - 1) & (WARP - 1);
                const unsigned cluster = __shfl_sync(ALL, own, row);
                clusters[i] = rows ? cluster : WARP;
                values[i] = rows && column < dim ? x[(top + row) * dim + column] : 0;
            }
#pragma unroll
            for (int i = 0; i < AHEAD; i++) {
                if (clusters[i] < WARP) sums[warp][clusters[i]][lane] += values[i];
                size += clusters[i] == lane;
            }
        }
    }
    sizes[warp][lane] = size;
    __syncthreads();

    for (int cluster = warp; cluster < WARP && first + cluster < k; cluster += WARPS) {
        double sum = 0, *line = out + (run * k + first + cluster) * (dim + 1);
        int64_t count = 0;
        for (int each = 0; each < WARPS; each++) sum += sums[each][cluster][lane], count += sizes[each][cluster];
        if (column < dim) line[column] = sum;
        if (column == 0) line[dim] = (double)count;
    }
}
