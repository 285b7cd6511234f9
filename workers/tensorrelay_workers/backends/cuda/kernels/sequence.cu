// Fills a vector with a stretch of a sequence, each element of which depends on its position alone.
// backends/library/creation.py says what the numbers of each kind mean.
enum Kind { ARANGE, LINSPACE, UNIFORM, NORMAL };

struct Args {
    OUT *out;
    i64 count, step, kind, first;
    u64 whole[2];
    f64 real[4];
};

// SplitMix64, with the second half of the key mixed in between its rounds. The result is in [0, 1).
INLINE f64 draw(const u64 *key, u64 position) {
    u64 bits = position * 0x9E3779B97F4A7C15ull + key[0];
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull ^ key[1];
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
    return (f64)((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

// cos(2 pi turns) for turns in [0, 1). The argument of the series is at most pi / 2, so needs no reduction.
INLINE f64 cos_of_turns(f64 turns) {
    const f64 x = (fabs(turns - 0.5) - 0.25) * 6.283185307179586;
    f64 sum = 1;
#pragma unroll
    for (int n = 20; n > 0; n -= 2) sum = 1 - sum * (x * x) * (1.0 / (n * (n + 1)));
    return x * sum;
}

INLINE OUT element(const Args &a, i64 at) {
    if (a.kind == ARANGE) {
#if IS_FLOAT
        if (at < 2) return FROM_F64(at ? a.real[1] : a.real[0]);
        const REAL start = (REAL)a.real[0];
        return FROM_F64((f64)((REAL)at * ((REAL)a.real[1] - start) + start));
#else
        return FROM_U64((u64)at * (a.whole[1] - a.whole[0]) + a.whole[0]);
#endif
    }
    if (a.kind == LINSPACE) {
        const f64 value = at == (i64)a.whole[1] ? a.real[2] : (f64)at / (f64)a.whole[0] * a.real[1] + a.real[0];
        return FROM_F64(FLOORS ? floor(value) : value);
    }
    if (a.kind == UNIFORM) {
        const f64 value = draw(a.whole, at) * a.real[1] + a.real[0];
        return FROM_F64(value < a.real[2] ? a.real[2] : value > a.real[3] ? a.real[3] : value);
    }
    // The Box-Muller transform.
    const f64 radius = sqrt(-2 * log1p(-draw(a.whole, 2 * at)));
    return FROM_F64(radius * cos_of_turns(draw(a.whole, 2 * at + 1)) * a.real[1] + a.real[0]);
}

KERNEL sequence(const Args a) {
    for (i64 i = (i64)blockIdx.x * THREADS + threadIdx.x; i < a.count; i += (i64)gridDim.x * THREADS)
        a.out[i * a.step] = element(a, a.first + i);
}
