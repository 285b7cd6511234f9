/* A matrix product of any dtypes, a tile of the output at a time. Operands are converted in pieces that
   fit the cache, sums stay in the accumulator's type until they are whole, and the output is written once.

   The planner defines the storage types `lhs_t`, `rhs_t` and `out_t`; `lane`, which operands convert to
   through `lhs_lane` and `rhs_lane`; `sum`, the accumulator; `real`, in which scales are applied, with
   `sum_real`, `out_real` and `real_out`; the block sizes MC, NC and KC; and one of three methods:

   DOTS     few rows, rhs contiguous along k: dot products straight from rhs
   SWEEPS   few rows, rhs contiguous along n: rows of rhs added into the tile
   PANELS   anything: columns of rhs packed for a kernel that holds MR x NR sums in registers */

enum { LHS, RHS, OUT, LHS_SCALE, RHS_SCALE, TENSORS };

struct args {
    i64 part, parts;
    scalar alpha, beta;
    void *buffer[TENSORS];
    char *workspace;
    i64 m, n, k, batches, offset[TENSORS], down[TENSORS], across[TENSORS], rank;
    struct { i64 extent, stride[TENSORS]; } dim[];
};

/* Each sum takes PAIR lanes at a step: two 16-bit integers, or one of anything else. */
#define PAIR ((int)(sizeof(sum) / sizeof(lane)))
#define WIDTH ((int)(32 / sizeof(sum)))
#define LANES (PAIR * WIDTH)
#define MR 6
#define NR (2 * WIDTH)
#define ROLLED _Pragma("GCC unroll 1")
#define UNROLLED _Pragma("GCC unroll 16")

typedef sum sums __attribute__((vector_size(32), aligned(sizeof(lane)), may_alias));
typedef lane lanes __attribute__((vector_size(32), aligned(sizeof(lane)), may_alias));
typedef sum group __attribute__((may_alias));

/* The padding keeps the rows of a block from falling into the same cache sets. */
typedef lane lhs_row[KC + LANES];
typedef sum tile_row[NC + NR];

struct workspace {
    tile_row tile[MC];
    lhs_row lhs[MC];
    lhs_row columns[NR];
#ifdef PANELS
    group panel[KC / PAIR][NR];
#endif
};
_Static_assert(sizeof(struct workspace) <= WORKSPACE_BYTES, "the blocks must fit the workspace");

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 round_up(i64 count, i64 unit) { return (count + unit - 1) / unit * unit; }

INLINE sums multiply_add(sums total, lanes a, lanes b) {
#if !defined(PAIRED)
    return total + a * b;
#elif defined(__AVX2__)
    return total + (sums)__builtin_ia32_pmaddwd256(a, b);
#else
    UNROLLED for (int i = 0; i < WIDTH; i++)
        total[i] += (sum)(a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1]);
    return total;
#endif
}

/* Converts a block into rows of lanes, zeroed up to a whole vector. It reads in the order of memory. */
#define DEFINE_CONVERT(side)                                                                              \
    static void convert_##side(lhs_row *RESTRICT to, const side##_t *RESTRICT from, i64 rows, i64 depth,  \
                               i64 row_step, i64 step) {                                                  \
        if (step == 1)                                                                                    \
            for (i64 i = 0; i < rows; i++)                                                                \
                for (i64 p = 0; p < depth; p++) to[i][p] = side##_lane(from[i * row_step + p]);           \
        else                                                                                              \
            for (i64 first = 0; first < rows; first += 16)                                                \
                for (i64 p = 0; p < depth; p++)                                                           \
                    ROLLED for (i64 i = first; i < least(first + 16, rows); i++)                          \
                        to[i][p] = side##_lane(from[i * row_step + p * step]);                            \
        if (depth % LANES)                                                                                \
            for (i64 i = 0; i < rows; i++) *(lanes *)&to[i][depth] = (lanes){0};                          \
    }
DEFINE_CONVERT(lhs)
DEFINE_CONVERT(rhs)

#if defined(DOTS)

#define COLUMNS 4

/* What the compiler cannot convert as a vector is converted into the workspace first. */
#ifdef RHS_IS_NATIVE
typedef rhs_t column_t;
#else
typedef lane column_t;
#endif

INLINE lanes load_column(const column_t *from) {
    typedef column_t stored __attribute__((vector_size(LANES * sizeof(column_t)), aligned(1), may_alias));
    return __builtin_convertvector(*(const stored *)from, lanes);
}

INLINE sum add_up(sums v) {
    sum half[WIDTH / 2];
    UNROLLED for (int i = 0; i < WIDTH / 2; i++) half[i] = v[i] + v[i + WIDTH / 2];
    UNROLLED for (int i = 1; i < WIDTH / 2; i++) half[0] += half[i];
    return half[0];
}

INLINE void dots(int rows, tile_row *tile, i64 j, i64 apart, const lhs_row *lhs,
                 const column_t *const *column, i64 depth) {
    sums total[2][COLUMNS] = {0};
    i64 p = 0;
    for (; p + LANES <= depth; p += LANES)
        UNROLLED for (int c = 0; c < COLUMNS; c++) {
            const lanes b = load_column(column[c] + p);
            UNROLLED for (int r = 0; r < rows; r++)
                total[r][c] = multiply_add(total[r][c], *(const lanes *)&lhs[r][p], b);
        }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int c = 0; c < COLUMNS; c++) tile[r][j + c * apart] += add_up(total[r][c]);
    ROLLED for (; p < depth; p++)
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int c = 0; c < COLUMNS; c++)
                tile[r][j + c * apart] += lhs[r][p] * (lane)column[c][p];
}

INLINE void accumulate(struct workspace *w, const rhs_t *rhs, i64 rows, i64 width, i64 depth, i64 down,
                       i64 across) {
    /* Columns far apart make long separate streams, which the hardware prefetches side by side. */
    const i64 apart = (width + COLUMNS - 1) / COLUMNS;
    for (i64 j = 0; j < apart; j++) {
        const column_t *column[COLUMNS];
        UNROLLED for (int c = 0; c < COLUMNS; c++) {
            const rhs_t *stored = rhs + least(j + c * apart, width - 1) * across;
#ifdef RHS_IS_NATIVE
            column[c] = stored;
#else
            convert_rhs(w->columns + c, stored, 1, depth, 0, 1);
            column[c] = w->columns[c];
#endif
        }
        i64 i = 0;
        for (; i + 2 <= rows; i += 2) dots(2, w->tile + i, j, apart, w->lhs + i, column, depth);
        if (i < rows) dots(1, w->tile + i, j, apart, w->lhs + i, column, depth);
    }
}

#elif defined(SWEEPS)

INLINE void sweep(int count, sum *RESTRICT to, const lane *RESTRICT a, const rhs_t *RESTRICT b, i64 width,
                  i64 down) {
    for (i64 j = 0; j < width; j++) {
        sum total = 0;
        UNROLLED for (int p = 0; p < count; p++) total += a[p] * rhs_lane(b[p * down + j]);
        to[j] += total;
    }
}

INLINE void accumulate(struct workspace *w, const rhs_t *rhs, i64 rows, i64 width, i64 depth, i64 down,
                       i64 across) {
    i64 p = 0;
    for (; p + 4 <= depth; p += 4)
        for (i64 i = 0; i < rows; i++) sweep(4, w->tile[i], &w->lhs[i][p], rhs + p * down, width, down);
    for (; p < depth; p++)
        for (i64 i = 0; i < rows; i++) sweep(1, w->tile[i], &w->lhs[i][p], rhs + p * down, width, down);
}

#else

/* Interleaving the two halves of WIDTH vectors, log2(WIDTH) times over, transposes them. */
INLINE void transpose(sums *v) {
    UNROLLED for (int round = 1; round < WIDTH; round *= 2) {
        sums next[WIDTH];
        UNROLLED for (int i = 0; i < WIDTH / 2; i++) {
            const sums a = v[i], b = v[i + WIDTH / 2];
#ifdef WIDE_SUMS
            next[2 * i] = (sums){a[0], b[0], a[1], b[1]};
            next[2 * i + 1] = (sums){a[2], b[2], a[3], b[3]};
#else
            next[2 * i] = (sums){a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]};
            next[2 * i + 1] = (sums){a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]};
#endif
        }
        UNROLLED for (int i = 0; i < WIDTH; i++) v[i] = next[i];
    }
}

/* A panel holds, for each step along k, the lanes of NR columns side by side. */
INLINE void pack_panel(struct workspace *w, const rhs_t *rhs, i64 width, i64 depth, i64 down, i64 across) {
    if (across == 1 && width == NR && depth % PAIR == 0) {
        lane *RESTRICT to = (lane *)w->panel;
        ROLLED for (i64 p = 0; p < depth; p += PAIR)
            for (int j = 0; j < NR; j++)
                UNROLLED for (int h = 0; h < PAIR; h++)
                    to[p * NR + j * PAIR + h] = rhs_lane(rhs[(p + h) * down + j]);
        return;
    }
    convert_rhs(w->columns, rhs, width, depth, across, down);
    for (i64 j = width; j < NR; j++)
        __builtin_memset(w->columns[j], 0, round_up(depth, LANES) * sizeof(lane));
    for (i64 p = 0; p < depth; p += LANES)
        for (int j = 0; j < NR; j += WIDTH) {
            sums v[WIDTH];
            UNROLLED for (int i = 0; i < WIDTH; i++) v[i] = *(const sums *)&w->columns[j + i][p];
            transpose(v);
            UNROLLED for (int i = 0; i < WIDTH; i++) *(sums *)&w->panel[p / PAIR + i][j] = v[i];
        }
}

INLINE void block(int rows, tile_row *tile, i64 j, const lhs_row *lhs, const group (*panel)[NR], i64 steps) {
    sums total[MR][2] = {0};
    _Pragma("GCC unroll 2") for (i64 p = 0; p < steps; p++) {
        const lanes left = *(const lanes *)panel[p], right = *(const lanes *)(panel[p] + WIDTH);
        UNROLLED for (int r = 0; r < rows; r++) {
            /* Subtracting a vector of zeros is how C spells a broadcast. */
            const lanes a = (lanes)(((const group *)lhs[r])[p] - (sums){0});
            total[r][0] = multiply_add(total[r][0], a, left);
            total[r][1] = multiply_add(total[r][1], a, right);
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        *(sums *)&tile[r][j] += total[r][0];
        *(sums *)&tile[r][j + WIDTH] += total[r][1];
    }
}

INLINE void accumulate(struct workspace *w, const rhs_t *rhs, i64 rows, i64 width, i64 depth, i64 down,
                       i64 across) {
    const i64 steps = (depth + PAIR - 1) / PAIR;
    for (i64 j = 0; j < width; j += NR) {
        pack_panel(w, rhs + j * across, least(NR, width - j), depth, down, across);
        i64 i = 0;
        for (; i + MR <= rows; i += MR) block(MR, w->tile + i, j, w->lhs + i, w->panel, steps);
        for (; i + 4 <= rows; i += 4) block(4, w->tile + i, j, w->lhs + i, w->panel, steps);
        for (; i + 2 <= rows; i += 2) block(2, w->tile + i, j, w->lhs + i, w->panel, steps);
        if (i < rows) block(1, w->tile + i, j, w->lhs + i, w->panel, steps);
    }
}

#endif

INLINE void store_row(out_t *RESTRICT out, i64 step, const sum *RESTRICT row, const real *RESTRICT scales,
                      i64 width, real factor, real beta) {
    if (beta == 0)
        for (i64 j = 0; j < width; j++) out[j * step] = real_out(sum_real(row[j]) * scales[j] * factor);
    else
        for (i64 j = 0; j < width; j++)
            out[j * step] = real_out(sum_real(row[j]) * scales[j] * factor + beta * out_real(out[j * step]));
}

static void store(const struct args *a, const i64 *at, const tile_row *tile, i64 rows, i64 width) {
    const f32 *lhs_scale = a->buffer[LHS_SCALE], *rhs_scale = a->buffer[RHS_SCALE];
    real scales[NC];
    for (i64 j = 0; j < width; j++)
        scales[j] = HAS_RHS_SCALE ? rhs_scale[at[RHS_SCALE] + j * a->across[RHS_SCALE]] : 1;
    for (i64 i = 0; i < rows; i++) {
        real factor = (real)a->alpha;
        if (HAS_LHS_SCALE) factor *= lhs_scale[at[LHS_SCALE] + i * a->down[LHS_SCALE]];
        out_t *out = (out_t *)a->buffer[OUT] + at[OUT] + i * a->down[OUT];
        store_row(out, a->across[OUT], tile[i], scales, width, factor, (real)a->beta);
    }
}

void matmul_part(const struct args *a) {
    struct workspace *w = (struct workspace *)(a->workspace + a->part * WORKSPACE_BYTES);
    const i64 tiles_down = (a->m + MC - 1) / MC, tiles_across = (a->n + NC - 1) / NC;
    const i64 tiles = a->batches * tiles_down * tiles_across;
    const lhs_t *converted = 0;
    i64 converted_rows = 0;
    for (i64 tile = tiles * a->part / a->parts; tile < tiles * (a->part + 1) / a->parts; tile++) {
        const i64 j = tile % tiles_across * NC, i = tile / tiles_across % tiles_down * MC;
        const i64 rows = least(MC, a->m - i), width = least(NC, a->n - j);
        i64 at[TENSORS];
        for (int t = 0; t < TENSORS; t++)
            at[t] = a->offset[t] + (t == RHS ? 0 : i * a->down[t]) + (t == LHS ? 0 : j * a->across[t]);
        for (i64 d = a->rank - 1, rest = tile / tiles_across / tiles_down; d >= 0; rest /= a->dim[d--].extent)
            for (int t = 0; t < TENSORS; t++) at[t] += rest % a->dim[d].extent * a->dim[d].stride[t];

        for (i64 r = 0; r < rows; r++) __builtin_memset(w->tile[r], 0, round_up(width, NR) * sizeof(sum));
        for (i64 p = 0; p < a->k; p += KC) {
            const i64 depth = least(KC, a->k - p);
            const lhs_t *lhs = (const lhs_t *)a->buffer[LHS] + at[LHS] + p * a->across[LHS];
            const rhs_t *rhs = (const rhs_t *)a->buffer[RHS] + at[RHS] + p * a->down[RHS];
            /* When one block spans k, a whole row of tiles uses the same one. */
            if (a->k > KC || lhs != converted || rows > converted_rows) {
                convert_lhs(w->lhs, lhs, rows, depth, a->down[LHS], a->across[LHS]);
                converted = lhs;
                converted_rows = rows;
            }
            accumulate(w, rhs, rows, width, depth, a->down[RHS], a->across[RHS]);
        }
        store(a, at, w->tile, rows, width);
    }
}
