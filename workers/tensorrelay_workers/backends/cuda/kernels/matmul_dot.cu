// Few rows, with each column of rhs lying along k, as in `queries @ corpus.T`. Reading rhs is the whole cost:
// LANES threads take 16-byte lines from COLUMNS columns at once, and add up their parts by shuffles.
constexpr int WIDTH = THREADS / LANES * COLUMNS;

template <int N, int LHS_WIDTH, int RHS_WIDTH>
INLINE void accumulate(const Args &a, const LHS *const (&lhs)[ROWS], const RHS *const (&rhs)[COLUMNS],
                       i64 depth, SUM (&sums)[ROWS][COLUMNS]) {
    Line<RHS, N> y[COLUMNS];
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) y[c] = load<N, RHS_WIDTH>(rhs[c] + depth * a.rhs_depth, a.rhs_depth);
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
        const Line<LHS, N> x = load<N, LHS_WIDTH>(lhs[r] + depth * a.lhs_depth, a.lhs_depth);
#pragma unroll
        for (int i = 0; i < N; i++)
#pragma unroll
            for (int c = 0; c < COLUMNS; c++)
                sums[r][c] = multiply_add(LHS_TO_SUM(x.at[i]), RHS_TO_SUM(y[c].at[i]), sums[r][c]);
    }
}

KERNEL matmul_dot(const Args a) {
    const int lane = threadIdx.x % LANES;
    for (i64 task = blockIdx.x; task < tile_count<ROWS>(a, WIDTH); task += gridDim.x) {
        const Tile tile = tile_at<ROWS>(a, WIDTH, task);
        const i64 column = tile.column + threadIdx.x / LANES * COLUMNS;
        // Past the edge a thread repeats the last row or column, which keeps the warp whole for the shuffles.
        const LHS *lhs[ROWS];
        const RHS *rhs[COLUMNS];
#pragma unroll
        for (int r = 0; r < ROWS; r++) lhs[r] = tile.in.lhs + lesser(tile.row + r, a.m - 1) * a.lhs_row;
#pragma unroll
        for (int c = 0; c < COLUMNS; c++) rhs[c] = tile.in.rhs + lesser(column + c, a.n - 1) * a.rhs_column;

        SUM sums[ROWS][COLUMNS] = {};
        const i64 in_lines = a.k / RHS_LINE * RHS_LINE;
        // A round has COLUMNS loads in flight already, and unrolling doubles the registers.
#pragma unroll 1
        for (i64 depth = lane * RHS_LINE; depth < in_lines; depth += LANES * RHS_LINE)
            accumulate<RHS_LINE, LHS_LINE, RHS_LINE>(a, lhs, rhs, depth, sums);
#pragma unroll 1
        for (i64 depth = in_lines + lane; depth < a.k; depth += LANES)
            accumulate<1, 1, 1>(a, lhs, rhs, depth, sums);

#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            SUM mine = 0;
#pragma unroll
            for (int c = 0; c < COLUMNS; c++) {
#pragma unroll
                for (int other = LANES / 2; other; other /= 2)
                    sums[r][c] += __shfl_xor_sync(WHOLE_WARP, sums[r][c], other);
                if (lane == c) mine = sums[r][c];
            }
            if (lane < COLUMNS && tile.row + r < a.m && column + lane < a.n)
                finish(a, tile.in, tile.row + r, column + lane, mine);
        }
    }
}
