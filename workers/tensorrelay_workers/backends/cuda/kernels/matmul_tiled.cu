// Many rows. A block owns a TILE by TILE square of the result and walks k in panels of DEPTH, which it converts
// to SUM on their way into shared memory. A thread owns SPANS by SPANS squares of four by four.
constexpr int DEPTH = 16, SPANS = TILE / 64, LINES = TILE * DEPTH / 4 / THREADS;
static_assert(THREADS == 256, "the threads form a 16 by 16 square");

// The spare line spreads a transposing store over the banks.
typedef Line<SUM, 4> Panel[DEPTH][TILE / 4 + 1];

// A thread's share of one operand's panel. Its lines lie along k or across it, whichever memory does.
template <typename T, int WIDTH, bool ALONG_K> struct Share {
    Line<T, 4> lines[LINES];

    static INLINE int side(int i) {
        const int line = threadIdx.x + i * THREADS;
        return ALONG_K ? line / (DEPTH / 4) : line % (TILE / 4) * 4;
    }
    static INLINE int depth(int i) {
        const int line = threadIdx.x + i * THREADS;
        return ALONG_K ? line % (DEPTH / 4) * 4 : line / (TILE / 4);
    }

    INLINE void fetch(const T *corner, i64 side_step, i64 depth_step, i64 sides, i64 depths) {
#pragma unroll
        for (int i = 0; i < LINES; i++) {
            const i64 across = sides - side(i), along = depths - depth(i);
            const i64 count = across <= 0 || along <= 0 ? 0 : ALONG_K ? along : across;
            const T *first = corner + side(i) * side_step + depth(i) * depth_step;
            lines[i] = load_some<4, WIDTH>(first, ALONG_K ? depth_step : side_step, count);
        }
    }

    template <typename Convert> INLINE void store(Panel &panel, Convert convert) const {
#pragma unroll
        for (int i = 0; i < LINES; i++)
#pragma unroll
            for (int j = 0; j < 4; j++) {
                const SUM value = convert(lines[i].at[j]);
                if (ALONG_K) panel[depth(i) + j][side(i) / 4].at[side(i) % 4] = value;
                else panel[depth(i)][side(i) / 4].at[j] = value;
            }
    }
};

KERNEL matmul_tiled(const Args a) {
    __shared__ Panel left, right;
    const int down = threadIdx.x / 16, across = threadIdx.x % 16;
    for (i64 task = blockIdx.x; task < tile_count<TILE>(a, TILE); task += gridDim.x) {
        const Tile tile = tile_at<TILE>(a, TILE, task);
        const LHS *lhs = tile.in.lhs + tile.row * a.lhs_row;
        const RHS *rhs = tile.in.rhs + tile.column * a.rhs_column;
        const i64 rows = a.m - tile.row, columns = a.n - tile.column;
        Share<LHS, LHS_LINE, LHS_ALONG_K> from_lhs;
        Share<RHS, RHS_LINE, RHS_ALONG_K> from_rhs;
        from_lhs.fetch(lhs, a.lhs_row, a.lhs_depth, rows, a.k);
        from_rhs.fetch(rhs, a.rhs_column, a.rhs_depth, columns, a.k);

        SUM sums[4 * SPANS][4 * SPANS] = {};
        for (i64 left_of_k = a.k; left_of_k > 0;) {
            from_lhs.store(left, [](LHS x) { return LHS_TO_SUM(x); });
            from_rhs.store(right, [](RHS y) { return RHS_TO_SUM(y); });
            __syncthreads();
            // The next panel's loads are in flight while this one is multiplied.
            left_of_k -= DEPTH;
            from_lhs.fetch(lhs += DEPTH * a.lhs_depth, a.lhs_row, a.lhs_depth, rows, left_of_k);
            from_rhs.fetch(rhs += DEPTH * a.rhs_depth, a.rhs_column, a.rhs_depth, columns, left_of_k);
#pragma unroll
            for (int d = 0; d < DEPTH; d++) {
                Line<SUM, 4> x[SPANS], y[SPANS];
#pragma unroll
                for (int s = 0; s < SPANS; s++) x[s] = left[d][down + 16 * s], y[s] = right[d][across + 16 * s];
#pragma unroll
                for (int r = 0; r < 4 * SPANS; r++)
#pragma unroll
                    for (int c = 0; c < 4 * SPANS; c++)
                        sums[r][c] = multiply_add(x[r / 4].at[r % 4], y[c / 4].at[c % 4], sums[r][c]);
            }
            __syncthreads();
        }

#pragma unroll
        for (int r = 0; r < 4 * SPANS; r++)
#pragma unroll
            for (int c = 0; c < 4 * SPANS; c++) {
                const int row = r / 4 * 64 + down * 4 + r % 4, column = c / 4 * 64 + across * 4 + c % 4;
                if (row < rows && column < columns)
                    finish(a, tile.in, tile.row + row, tile.column + column, sums[r][c]);
            }
    }
}
