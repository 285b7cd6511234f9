/* What a reduction knows of some of its values, as a `total`, in C and in CUDA C. Each family has:

       FIELDS(X)       X(type, name) for each member of a total
       nothing()       the total of no value
       gather(...)     that of n values, from 1 to RUN, which lie `pitch` apart and have rising positions
       merge(a, b)     that of two totals, in either order
       finish(...)     the answer, from the total of all `count` values */

#define MEMBER(type, name) type name;
#define GATHER INLINE total gather(const value *x, i64 pitch, int n, i64 position, i64 step)
#define FINISH(type) INLINE type finish(total t, f64 count, f64 divisor)
#define FROM(first) UNROLLED for (int i = first; i < RUN; i++) if (i < n)
#define GIVE(...) { const total given = {__VA_ARGS__}; return given; }

INLINE i64 lesser(i64 a, i64 b) { return a < b ? a : b; }

#if defined(FOLD)
/* An operation whose order does not matter. */
#define FIELDS(X) X(folded, all)
typedef struct { FIELDS(MEMBER) } total;
INLINE total nothing(void) GIVE((folded)(IDENTITY))
INLINE total merge(total a, total b) GIVE(combine(a.all, b.all))
GATHER {
    folded all = lift(x[0]);
    FROM(1) all = combine(all, lift(x[i * pitch]));
    GIVE(all)
}
FINISH(folded) { return t.all; }

#elif defined(SUM)
/* Only a run is summed as `summed`. Runs add up in float64, with what rounding loses if that matters.

   One shard's sum may overflow where the whole does not. So a total that leaves its worker also has
   `scaled`, the sum over 2^64, which then stands in. */
#ifdef TRAVELS
#define IF_TRAVELS(...) __VA_ARGS__
#else
#define IF_TRAVELS(...)
#endif
#define FIELDS(X) X(f64, sum) X(f64, lost) IF_TRAVELS(X(f64, scaled))
typedef struct { FIELDS(MEMBER) } total;
INLINE total nothing(void) GIVE(0, 0, IF_TRAVELS(0))
INLINE total merge(total a, total b) {
    const f64 sum = a.sum + b.sum, of_b = sum - a.sum;
    GIVE(sum, sizeof(summed) < 8 ? a.lost : a.lost + b.lost + ((a.sum - (sum - of_b)) + (b.sum - of_b)),
         IF_TRAVELS(a.scaled + b.scaled))
}
GATHER {
    summed even = (summed)x[0], odd = (summed)-0.0;
    IF_TRAVELS(f64 scaled = even * 0x1p-64;)
    FROM(1) {
        if (i % 2) odd += (summed)x[i * pitch];
        else even += (summed)x[i * pitch];
        IF_TRAVELS(scaled += (f64)x[i * pitch] * 0x1p-64;)
    }
    GIVE((f64)(even + odd), -0.0, IF_TRAVELS(scaled))
}
INLINE f64 answer(f64 sum, f64 count) { return ANSWER; }
FINISH(f64) {
    const f64 sum = sizeof(summed) == 8 && t.lost - t.lost == 0 ? t.sum + t.lost : t.sum;
    IF_TRAVELS(if (sum - sum != 0) return answer(t.scaled, count) * 0x1p64;)
    return answer(sum, count);
}

#elif defined(COMPLEX_SUM)
/* Each part adds up as a float64 does in SUM. */
#define FIELDS(X) X(f64, re) X(f64, im) X(f64, lost_re) X(f64, lost_im)
typedef struct { FIELDS(MEMBER) } total;
INLINE f64 lost_by(f64 a, f64 b) { const f64 sum = a + b, of_b = sum - a; return (a - (sum - of_b)) + (b - of_b); }
INLINE f64 restored(f64 sum, f64 lost) { return lost - lost == 0 ? sum + lost : sum; }
INLINE total nothing(void) GIVE(0, 0, 0, 0)
INLINE total merge(total a, total b) GIVE(a.re + b.re, a.im + b.im, a.lost_re + b.lost_re + lost_by(a.re, b.re),
                                          a.lost_im + b.lost_im + lost_by(a.im, b.im))
GATHER {
    f64 re = -0.0, im = -0.0;
    FROM(0) re += lift(x[i * pitch]).re, im += lift(x[i * pitch]).im;
    GIVE(re, im, 0, 0)
}
FINISH(c128) { const c128 sum = {restored(t.re, t.lost_re), restored(t.im, t.lost_im)}; return sum; }

#elif defined(COMPLEX_FOLD)
/* As FOLD, in complex128. The parts are members of their own, since a warp exchanges only numbers. */
#define FIELDS(X) X(f64, re) X(f64, im)
typedef struct { FIELDS(MEMBER) } total;
FINISH(c128) { const c128 all = {t.re, t.im}; return all; }
INLINE total nothing(void) GIVE(IDENTITY)
INLINE total merge(total a, total b) {
    const c128 all = combine(finish(a, 0, 0), finish(b, 0, 0));
    GIVE(all.re, all.im)
}
GATHER {
    c128 all = lift(x[0]);
    FROM(1) all = combine(all, lift(x[i * pitch]));
    GIVE(all.re, all.im)
}

#elif defined(PRODUCT)
/* The exponent is kept apart, or one share of the values could overflow while another holds a zero. */
#define FIELDS(X) X(f64, fraction) X(i64, exponent)
typedef struct { FIELDS(MEMBER) } total;
typedef union { f64 f; u64 u; } f64_or_bits;
INLINE f64 power_of_two(i64 exponent) { f64_or_bits x; x.u = (u64)(exponent + 1023) << 52; return x.f; }
INLINE total split(f64 number, i64 exponent) {
    f64_or_bits x;
    x.f = number;
    const i64 own = lesser((i64)(x.u >> 52 & 0x7ff) - 1023, 1022);
    GIVE(number * power_of_two(-own), exponent + own)
}
INLINE total nothing(void) GIVE(1, 0)
INLINE total merge(total a, total b) { return split(a.fraction * b.fraction, a.exponent + b.exponent); }
GATHER {
    total t = split((f64)x[0], 0);
    FROM(1) {
        const total next = split((f64)x[i * pitch], t.exponent);
        t.fraction *= next.fraction;
        t.exponent = next.exponent;
    }
    return t;
}
FINISH(f64) {
    const i64 exponent = -lesser(-lesser(t.exponent, 2000), 2000);
    return t.fraction * power_of_two(exponent / 2) * power_of_two(exponent - exponent / 2);
}

#elif defined(SPREAD)
/* The mean is measured from `origin`, one of the values, so a large one costs no digits. */
#define FIELDS(X) X(f64, n) X(f64, origin) X(f64, mean) X(f64, squares)
typedef struct { FIELDS(MEMBER) } total;
INLINE total nothing(void) GIVE(0, 0, 0, 0)
INLINE total merge(total a, total b) {
    const f64 n = a.n + b.n, gap = (b.origin - a.origin) + (b.mean - a.mean);
    const f64 apart = a.n * b.n > 0 ? gap : 0, shift = apart * (b.n / (n > 0 ? n : 1));
    GIVE(n, a.n > 0 ? a.origin : b.origin, a.n > 0 ? a.mean + shift : b.mean,
         a.squares + b.squares + apart * shift * a.n)
}
GATHER {
    const f64 origin = (f64)x[0];
    f64 mean = 0, squares = 0;
    FROM(1) mean += (f64)x[i * pitch] - origin;
    mean = n == RUN ? mean * (1.0 / RUN) : mean / n;
    FROM(0) {
        const f64 deviation = (f64)x[i * pitch] - origin - mean;
        squares += deviation * deviation;
    }
    GIVE((f64)n, origin, mean, squares)
}
FINISH(f64) {
    const f64 variance = t.squares / (count > 0 ? divisor : 0);
    return ANSWER;
}

#elif defined(POSITION)
#define FIELDS(X) X(value, best) X(i64, position)
typedef struct { FIELDS(MEMBER) } total;
INLINE int beats(value a, value b) { return !(b AT_LEAST_AS_GOOD a) & (b == b); }
INLINE total nothing(void) GIVE((value)(IDENTITY), 0x7fffffffffffffffll)
INLINE total merge(total a, total b) {
    const int second = beats(b.best, a.best) | (!beats(a.best, b.best) & (b.position < a.position));
    GIVE(second ? b.best : a.best, second ? b.position : a.position)
}
GATHER {
    value best = x[0];
    u32 which = 0;
    FROM(1) {
        const value next = x[i * pitch];
        const int better = beats(next, best);
        which = better ? (u32)i : which;
        best = better ? next : best;
    }
    GIVE(best, position + (i64)which * step)
}
FINISH(i64) { return t.position; }

#elif defined(CHECKSUM)
/* Of unsigned integers. Each is mixed with its position by steps that can be undone, so no single change,
   and hardly any other, leaves the sum as it was. */
#define FIELDS(X) X(u64, sum)
typedef struct { FIELDS(MEMBER) } total;
INLINE total nothing(void) GIVE(0)
INLINE total merge(total a, total b) GIVE(a.sum + b.sum)
GATHER {
    const u64 start = (u64)position * 0x9e3779b97f4a7c15ull, stride = (u64)step * 0x9e3779b97f4a7c15ull;
    u64 sum = 0;
    FROM(0) {
        u64 mixed = (u64)x[i * pitch] + start + (u64)i * stride;
        mixed = (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93ull;
        sum += mixed ^ mixed >> 32;
    }
    GIVE(sum)
}
FINISH(u64) { return t.sum; }

#elif defined(SOFTMAX)
/* The sum is that of exp(x - top). `top` is never minus infinity, so such values count for nothing, and
   never NaN, which the sum passes on. */
#define FIELDS(X) X(value, top) X(f64, sum)
typedef struct { FIELDS(MEMBER) } total;
INLINE value higher(value top, value x) { return x > top ? x : top; }
INLINE total nothing(void) GIVE((value)(sizeof(value) == 4 ? -0x1.fffffep127 : -0x1.fffffffffffffp1023), 0)
INLINE total merge(total a, total b) {
    const int second = b.top > a.top;
    const f64 scale = exponential(second ? a.top - b.top : b.top - a.top);
    GIVE(second ? b.top : a.top, (second ? a.sum : b.sum) * scale + (second ? b.sum : a.sum))
}
GATHER {
    value top = nothing().top, sum = 0;
    FROM(0) top = higher(top, x[i * pitch]);
    FROM(0) sum += exponential(x[i * pitch] - top);
    GIVE(top, (f64)sum)
}
#endif

/* What the output gets for a total: the total itself, or its answer. */
#ifdef UNFINISHED
typedef total result;
#define OUTCOME(t, count, divisor) (t)
#else
typedef ANSWER_STORAGE result;
#define OUTCOME(t, count, divisor) stored(finish(t, count, divisor))
#endif
