// What the matmul kernels share. The macros name the stored types (LHS, RHS, OUT), the type that products are
// summed in (SUM, unsigned for integers so that it wraps), the one that scales and scalars are applied in
// (FINAL), and the conversions between them. With PACKED, an element of LHS or RHS is four int8 along k.
struct Args {
    const LHS *lhs;
    const RHS *rhs;
    OUT *out;
    const f32 *lhs_scale, *rhs_scale;
    SCALAR alpha, beta;
    i64 m, n, k, batches;
    i64 lhs_row, lhs_depth, rhs_depth, rhs_column, out_row, out_column, lhs_scale_row, rhs_scale_column;
    Axes<5> batch;
};

struct Matrices {
    const LHS *lhs;
    const RHS *rhs;
    OUT *out;
    const f32 *lhs_scale, *rhs_scale;
};

INLINE Matrices matrices(const Args &a, i64 batch) {
    const Offsets<5> at = locate(a.batch, batch);
    return {a.lhs + at.of[0], a.rhs + at.of[1], a.out + at.of[2],
            a.lhs_scale + at.of[3], a.rhs_scale + at.of[4]};
}

// Tiles that share their columns are neighbours in the grid, so that rhs comes from memory once.
struct Tile {
    Matrices in;
    i64 row, column;
};

template <int HEIGHT> INLINE i64 tile_count(const Args &a, i64 width) {
    return a.batches * tiles(a.m, HEIGHT) * tiles(a.n, width);
}

template <int HEIGHT> INLINE Tile tile_at(const Args &a, i64 width, i64 task) {
    const i64 down = tiles(a.m, HEIGHT), across = tiles(a.n, width), strip = task / down;
    return {matrices(a, strip / across), task % down * HEIGHT, strip % across * width};
}

INLINE SUM multiply_add(SUM x, SUM y, SUM sum) {
#if PACKED
    return (SUM)__dp4a((i32)x, (i32)y, (i32)sum);
#else
    return x * y + sum;
#endif
}

INLINE void finish(const Args &a, const Matrices &in, i64 row, i64 column, SUM sum) {
    FINAL value = SUM_TO_FINAL(sum);
    if (LHS_SCALED) value *= (FINAL)in.lhs_scale[row * a.lhs_scale_row];
    if (RHS_SCALED) value *= (FINAL)in.rhs_scale[column * a.rhs_scale_column];
    value *= (FINAL)a.alpha;
    OUT *out = in.out + row * a.out_row + column * a.out_column;
    if (a.beta != 0) value += (FINAL)a.beta * OUT_TO_FINAL(*out);
    *out = FINAL_TO_OUT(value);
}
