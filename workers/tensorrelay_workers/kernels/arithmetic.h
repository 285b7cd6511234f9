/* The ops that are too long for a row of the table, in C and in CUDA C. helpers.py explains the form. */

INLINE u64 f64_bits(f64 value) { union { f64 f; u64 u; } x; x.f = value; return x.u; }

INLINE f64 f64_from_bits(u64 bits) { union { f64 f; u64 u; } x; x.u = bits; return x.f; }

/* It wraps, so its low bits serve every width. */
INLINE u64 integer_power(u64 base, u64 exponent) {
    u64 power = 1;
    for (; exponent; exponent >>= 1, base *= base)
        if (exponent & 1) power *= base;
    return power;
}

/* As in Python, the remainder has the divisor's sign, and the quotient is the one that goes with it. */
INLINE $T floor_remainder$f($T x, $T y) {
    const $T rest = ${m}fmod$f(x, y);
    return rest == 0 ? ${m}copysign$f(0.0$f, y) : (rest < 0) != (y < 0) ? rest + y : rest;
}

INLINE $T floor_divide$f($T x, $T y) {
    if (y == 0) return x / y;
    const $T rest = ${m}fmod$f(x, y), near = (x - rest) / y - ((rest != 0) & ((rest < 0) != (y < 0)));
    const $T whole = ${m}floor$f(near);
    return near == 0 ? ${m}copysign$f(0.0$f, x / y) : near - whole > 0.5f ? whole + 1 : whole;
}

INLINE u64 common_divisor(u64 x, u64 y) {
    while (y) {
        const u64 rest = x % y;
        x = y, y = rest;
    }
    return x;
}

INLINE u64 common_multiple(u64 x, u64 y) { return x ? x / common_divisor(x, y) * y : 0; }

/* Sums of neighbouring bits, then of pairs and so on. Unlike the instruction, this vectorises. */
INLINE $U count_bits$f($U x) {
    const $U ones = ~($U)0, pairs = x - (x >> 1 & ones / 3);
    const $U fours = (pairs & ones / 5) + (pairs >> 2 & ones / 5);
    return ((fours + (fours >> 4)) & ones / 17) * (ones / 255) >> (8 * sizeof x - 8);
}

/* The two parts of frexp. A subnormal number is scaled up first, and 0, infinities and NaN stay whole. */
INLINE $U normal_bits$f($T x) { return ${T}_bits(x * (${m}fabs$f(x) < 1 ? 0x1p$digits$f : 1)); }

INLINE $T mantissa$f($T x) {
    const $U kept = normal_bits$f(x) & ~(($U)(2 * $bias + 1) << $digits);
    return (x == 0) | (x - x != 0) ? x : ${T}_from_bits(kept | ${T}_bits(0.5f));
}

INLINE i32 binary_exponent$f($T x) {
    const i32 biased = (i32)(normal_bits$f(x) >> $digits) & (2 * $bias + 1);
    return (x == 0) | (x - x != 0) ? 0 : biased - ($bias - 1) - (${m}fabs$f(x) < 1 ? $digits : 0);
}

/* On a GPU, whose threads branch past what they do not need. */
INLINE $T scalar_pow$f($T x, $T y) {
    return y == 2 ? x * x : y == 0.5f ? ${m}sqrt$f(x) : y == -1 ? 1 / x : y == 1 ? x : ${m}pow$f(x, y);
}
