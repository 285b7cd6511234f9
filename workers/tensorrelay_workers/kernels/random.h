/* Random numbers, in C and in CUDA C. helpers.py explains the form.

   They use only operations that IEEE 754 rounds exactly, so every device draws the same bits. Changing any of
   them changes what every seed gives. */

/* Philox4x32-10 (Salmon and others, SC 2011), whose counter is the position and then the stream. It gives the
   low half of its 128 bits. Each 32-bit word has a 64-bit lane, as a CPU's vector multiplication wants. */
INLINE u64 philox(u64 key, u64 stream, u64 position, u64 *high) {
    const u64 word = 0xffffffffull;
    u64 a = position, b = position >> 32, c = stream, d = stream >> 32;
#ifdef __CUDACC__
#pragma unroll
#else
#pragma GCC unroll 10
#endif
    for (u64 round = 0; round < 10; round++) {
        const u64 first = (a & word) * 0xD2511F53ull, second = (c & word) * 0xCD9E8D57ull;
        a = second >> 32 ^ b ^ (key + round * 0x9E3779B9ull);
        c = first >> 32 ^ d ^ ((key >> 32) + round * 0xBB67AE85ull);
        b = second;
        d = first;
    }
    *high = (c & word) | d << 32;
    return (a & word) | b << 32;
}

INLINE u64 random_bits(u64 key, u64 stream, u64 position) {
    u64 unused;
    return philox(key, stream, position, &unused);
}

/* The top 53 bits as a number in [0, 1). Few CPUs have a vector conversion from 64-bit integers. */
INLINE f64 fraction_of(u64 bits) {
    const u64 last = -(bits >> 11 & 1) & f64_bits(0x1p-53);
    return (f64_from_bits(bits >> 12 | f64_bits(1)) - 1) + f64_from_bits(last);
}

INLINE f64 random_uniform(u64 key, u64 stream, u64 position) {
    return fraction_of(random_bits(key, stream, position));
}

/* For x in (0, 1], by the series of 2 atanh(s). */
INLINE f64 portable_log(f64 x) {
    f64 exponent;
    const f64 rest = log_parts(x, &exponent), s = rest / (2 + rest), z = s * s, w = z * z;
    const f64 even = 1 + w * (1.0 / 5 + w * (1.0 / 9 + w * (1.0 / 13 + w * (1.0 / 17))));
    const f64 odd = 1.0 / 3 + w * (1.0 / 7 + w * (1.0 / 11 + w * (1.0 / 15 + w * (1.0 / 19))));
    return exponent * LN2 + 2 * s * (even + z * odd);
}

/* cos(2 pi turns) for turns in [0, 1), by the series of the sine of an angle of at most pi / 2. */
INLINE f64 cos_of_turns(f64 turns) {
    const f64 x = (${m}fabs(turns - 0.5) - 0.25) * 6.283185307179586, z = x * x, w = z * z;
    const f64 late_even = 1 / 6227020800.0 + w * (1 / 355687428096000.0);
    const f64 late_odd = 1 / 1307674368000.0 + w * (1 / 121645100408832000.0);
    const f64 even = 1 + w * (1 / 120.0 + w * (1 / 362880.0 + w * late_even));
    const f64 odd = 1 / 6.0 + w * (1 / 5040.0 + w * (1 / 39916800.0 + w * late_odd));
    return x * (even - z * odd);
}

/* The Box-Muller transform. */
INLINE f64 random_normal(u64 key, u64 stream, u64 position) {
    u64 angle;
    const f64 level = 1 - fraction_of(philox(key, stream, position, &angle));
    return ${m}sqrt(-2 * portable_log(level)) * cos_of_turns(fraction_of(angle));
}
