// What the topk kernels share. They move elements as BITS and compare them as unsigned keys, so one kernel
// serves every dtype of a size. A pass reads rows of `n` in runs of `run`, and writes runs of up to `keep`.
struct Args {
    const BITS *x;
    const i64 *origin;  // The index in the first pass's row of each element of a dense `x`; null in that pass.
    BITS *values;
    i64 *indices;
    i64 n, run, keep, rows, x_step, values_step, indices_step, aligned;
    i64 infinity;  // The largest magnitude of a float that is not NaN, as bits; 0 for an integer.
    i64 is_signed, largest;
    Axes<3> row_axes;
};

// Larger is better. The zeros of both signs have one key, and so have all NaNs.
INLINE KEY key_of(const Args &a, BITS bits) {
    constexpr KEY SIGN = (KEY)1 << (8 * sizeof(BITS) - 1), ALL = ~(KEY)0;
    const KEY magnitude = bits & (SIGN - 1);
    const KEY as_float = magnitude > (KEY)a.infinity ? ALL : bits & SIGN ? SIGN - magnitude : SIGN + magnitude;
    const KEY key = a.infinity ? as_float : a.is_signed ? bits ^ SIGN : bits;
    return a.largest ? key : ~key;
}

INLINE void emit(const Args &a, i64 row, const Offsets<3> &at, i64 from, i64 to) {
    a.values[at.of[1] + to * a.values_step] = a.x[at.of[0] + from * a.x_step];
    a.indices[at.of[2] + to * a.indices_step] = a.origin ? a.origin[row * a.n + from] : from;
}
