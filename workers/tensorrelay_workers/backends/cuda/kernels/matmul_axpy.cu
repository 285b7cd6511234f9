// Few rows, with rhs lying along n, as in `x @ weights`. LANES threads take neighbouring lines of one row of
// rhs, and the block's other threads share out k.
constexpr int WIDTH = LANES * RHS_LINE, SLICES = THREADS / LANES, WARPS = THREADS / 32;
static_assert(ROWS * WIDTH <= THREADS, "each result of a tile has a thread to finish it");

KERNEL matmul_axpy(const Args a) {
    __shared__ SUM partial[WARPS][ROWS][WIDTH];
    const int lane = threadIdx.x % LANES;
    for (i64 task = blockIdx.x; task < tile_count<ROWS>(a, WIDTH); task += gridDim.x) {
        const Tile tile = tile_at<ROWS>(a, WIDTH, task);
        const i64 column = tile.column + lane * RHS_LINE;
        const RHS *rhs = tile.in.rhs + column * a.rhs_column;

        SUM sums[ROWS][RHS_LINE] = {};
#pragma unroll 4
        for (i64 depth = threadIdx.x / LANES; depth < a.k; depth += SLICES) {
            const auto y = load_some<RHS_LINE, RHS_LINE>(rhs + depth * a.rhs_depth, a.rhs_column, a.n - column);
#pragma unroll
            for (int r = 0; r < ROWS; r++) {
                const LHS x = tile.in.lhs[lesser(tile.row + r, a.m - 1) * a.lhs_row + depth * a.lhs_depth];
#pragma unroll
                for (int i = 0; i < RHS_LINE; i++)
                    sums[r][i] = multiply_add(LHS_TO_SUM(x), RHS_TO_SUM(y.at[i]), sums[r][i]);
            }
        }

#pragma unroll
        for (int r = 0; r < ROWS; r++)
#pragma unroll
            for (int i = 0; i < RHS_LINE; i++) {
#pragma unroll
                for (int other = LANES; other < 32; other *= 2)
                    sums[r][i] += __shfl_xor_sync(WHOLE_WARP, sums[r][i], other);
                if (threadIdx.x % 32 < LANES) partial[threadIdx.x / 32][r][lane * RHS_LINE + i] = sums[r][i];
            }
        __syncthreads();
        const int r = threadIdx.x / WIDTH, c = threadIdx.x % WIDTH;
        if (r < ROWS && tile.row + r < a.m && tile.column + c < a.n) {
            SUM sum = 0;
            for (int warp = 0; warp < WARPS; warp++) sum += partial[warp][r][c];
            finish(a, tile.in, tile.row + r, tile.column + c, sum);
        }
        __syncthreads();
    }
}
