/* Exponentials, logarithms and their kin for the CPU, within 4 ulp. helpers.py explains the form.

   They select and never branch, so that a loop over them vectorises and every lane gets the same bits. */

/* Where one rounding is welcome but not needed. Without the instruction, `fma` is a slow call. */
INLINE $T mad$f($T x, $T y, $T z) {
#if defined(__FMA__) || defined(__aarch64__)
    return ${m}fma$f(x, y, z);
#else
    return x * y + z;
#endif
}

/* Odd and even terms are summed side by side, which halves the wait for the result. */
INLINE $T horner$f($T x, const $T *terms, int count) {
    const $T square = x * x;
    $T last = terms[count - 1], other = terms[count - 2];
#pragma GCC unroll 16
    for (int at = count - 3; at >= 0; at -= 2) last = mad$f(last, square, terms[at]);
#pragma GCC unroll 16
    for (int at = count - 4; at >= 0; at -= 2) other = mad$f(other, square, terms[at]);
    return count % 2 ? mad$f(other, x, last) : mad$f(last, x, other);
}

#define POLYNOMIAL$f(x, terms) horner$f(x, terms, sizeof(terms) / sizeof($T))

/* Adding this rounds a number to an integer, and leaves that integer in the low bits of the sum. */
#define ROUNDER$f 0x1.8p$digits$f

/* log(2) in two parts. The first is short enough that its product with an exponent is exact. */
#define LN2_HIGH$f (sizeof($T) == 4 ? 0x1.62e4p-1$f : 0x1.62e42fefa4p-1$f)

#define LN2_LOW$f (sizeof($T) == 4 ? 1.4286068203094173e-06$f : -1.7239444525614835e-13$f)

#define LN2$f 0.6931471805599453$f

#define LOG2E$f 1.4426950408889634$f

/* Beyond this on either side, exp has overflowed or is 0. */
#define EXP_LIMIT$f (($bias + $digits + 3) * LN2$f)

/* NaN passes through these. */
INLINE $T at_most$f($T x, $T high) { return high < x ? high : x; }

INLINE $T at_least$f($T x, $T low) { return low > x ? low : x; }

/* exp(x) is 2^k (1 + p). This gives p, and k + ROUNDER in `rounded`. */
INLINE $T exp_parts$f($T x, $T *rounded) {
    *rounded = mad$f(x, LOG2E$f, ROUNDER$f);
    const $T k = *rounded - ROUNDER$f, r = mad$f(k, -LN2_LOW$f, mad$f(k, -LN2_HIGH$f, x));
    return mad$f(r * r, POLYNOMIAL$f(r, EXPM1$f), r);
}

/* x 2^(k + more), in two steps, since a power near the ends of the range is not a normal number. */
INLINE $T scale$f($T x, $T rounded, int more) {
    const $U both = ${T}_bits(rounded) - ${T}_bits(ROUNDER$f) + (2 * $bias + more), half = both >> 1;
    return x * ${T}_from_bits(half << $digits) * ${T}_from_bits((both - half) << $digits);
}

/* exp(x) 2^more. */
INLINE $T scaled_exp$f($T x, int more) {
    $T rounded;
    const $T p = exp_parts$f(at_least$f(at_most$f(x, EXP_LIMIT$f), -EXP_LIMIT$f), &rounded);
    return scale$f(1 + p, rounded, more);
}

INLINE $T vector_exp$f($T x) { return scaled_exp$f(x, 0); }

INLINE $T vector_exp2$f($T x) {
    const $T limited = at_least$f(at_most$f(x, $bias + 2), -($bias + $digits + 3));
    const $T rounded = limited + ROUNDER$f, r = (limited - (rounded - ROUNDER$f)) * LN2$f;
    return scale$f(1 + mad$f(r * r, POLYNOMIAL$f(r, EXPM1$f), r), rounded, 0);
}

/* (exp(x) - 1) 2^more, where 2^(k + more) is a normal number. */
INLINE $T scaled_expm1$f($T x, int more) {
    $T rounded;
    const $T p = exp_parts$f(x, &rounded);
    const $T power = ${T}_from_bits((${T}_bits(rounded) + ($bias + more)) << $digits);
    return mad$f(power, p, power - ${T}_from_bits(($U)($bias + more) << $digits));
}

INLINE $T vector_expm1$f($T x) {
    const $T half = scaled_expm1$f(at_least$f(at_most$f(x, ($bias + 1.25$f) * LN2$f), -40), -1);
    return ${m}fabs$f(x) < 0x1p-60f ? x : half + half;
}

INLINE $T vector_tanh$f($T x) {
    const $T grown = scaled_expm1$f(2 * at_most$f(${m}fabs$f(x), 20), 0);
    return ${m}copysign$f(grown / (grown + 2), x);
}

INLINE $T vector_sinh$f($T x) {
    const $T size = ${m}fabs$f(x), z = x * x, half = scaled_exp$f(size, -1);
    const $T small = mad$f(size * z, POLYNOMIAL$f(z, SINH$f), size), large = half - 0.25f / half;
    return ${m}copysign$f(size < 1 ? small : large, x);
}

INLINE $T vector_cosh$f($T x) {
    const $T half = scaled_exp$f(${m}fabs$f(x), -1);
    return half + 0.25f / half;
}

INLINE $T vector_erf$f($T x) {
    const $T size = at_most$f(${m}fabs$f(x), sizeof($T) == 4 ? 4 : 6);
    return ${m}copysign$f(scaled_expm1$f(size * POLYNOMIAL$f(size, ERF$f), 0), x);
}

/* What the square loses to rounding would cost hundreds of ulp, so it is put back as a factor. */
INLINE $T vector_erfc$f($T x) {
    const $T size = at_most$f(${m}fabs$f(x), sizeof($T) == 4 ? 10.2f : 27.4f), k = sizeof($T) / 2;
    const $T square = size * size, lost = ${m}fma$f(size, size, -square);
    const $T fitted = POLYNOMIAL$f((size - k) / (size + k), ERFC$f);
    const $T tail = (1 + (fitted - mad$f(fitted, lost, lost))) / (1 + 2 * size) * vector_exp$f(-square);
    return x < 0 ? 2 - tail : tail;
}

/* A positive x is 2^exponent (1 + rest), with 1 + rest between sqrt(1/2) and sqrt(2). This gives rest. */
INLINE $T log_parts$f($T x, $T *exponent) {
    const $T smallest = ${T}_from_bits(($U)1 << $digits), whole = 0x1p$digits$f;
    const $U root = ${T}_bits(0.7071067811865476$f), fraction = (($U)1 << $digits) - 1;
    const $U bits = ${T}_bits(x * (x < smallest ? whole : 1)) + (${T}_bits(1) - root);
    const $T biased = ${T}_from_bits(bits >> $digits | ${T}_bits(whole));
    *exponent = biased - (x < smallest ? whole + $bias + $digits : whole + $bias);
    return ${T}_from_bits((bits & fraction) + root) - 1;
}

/* log(1 + rest) is 2 atanh(s), and 2s is rest - s rest, in which the rounding of s counts for little. */
INLINE $T log_of_rest$f($T rest) {
    const $T s = rest / (2 + rest), z = s * s;
    return mad$f(s, mad$f(z, POLYNOMIAL$f(z, LOG$f), -rest), rest);
}

/* A logarithm of x, given its value for a positive, finite x. */
INLINE $T log_or_limit$f($T x, $T value) {
    const $T limit = x == 0 ? -${m}inf$f() : ${m}nan$f("");
    const $T upwards = x < ${m}inf$f() ? value : x;
    return x > 0 ? upwards : limit;
}

INLINE $T vector_log$f($T x) {
    $T exponent;
    const $T near = log_of_rest$f(log_parts$f(x, &exponent));
    return log_or_limit$f(x, mad$f(exponent, LN2_HIGH$f, mad$f(exponent, LN2_LOW$f, near)));
}

INLINE $T vector_log2$f($T x) {
    $T exponent;
    const $T near = log_of_rest$f(log_parts$f(x, &exponent));
    return log_or_limit$f(x, mad$f(near, LOG2E$f, exponent));
}

INLINE $T vector_log1p$f($T x) {
    $T exponent;
    const $T sum = 1 + x, near = log_of_rest$f(log_parts$f(sum, &exponent)) + (x - (sum - 1)) / sum;
    const $T value = log_or_limit$f(sum, mad$f(exponent, LN2_HIGH$f, mad$f(exponent, LN2_LOW$f, near)));
    return ${m}copysign$f(value, x);
}

/* One step of Newton's method, with an exact residual, so that a cube has its exact root. */
INLINE $T vector_cbrt$f($T x) {
    const $T size = ${m}fabs$f(x), root = vector_exp$f(vector_log$f(size) * (1.0$f / 3));
    const $T square = root * root, quotient = size / square;
    const $T lost = ${m}fma$f(-quotient, square, size) - quotient * ${m}fma$f(root, root, -square);
    const $T better = root + ((quotient - root) + lost / square) * (1.0$f / 3);
    return (x == 0) | (size == ${m}inf$f()) ? x : ${m}copysign$f(better, x);
}

/* In these two a square could overflow past 2^60, where both are log(2x). */
INLINE $T vector_asinh$f($T x) {
    const $T size = ${m}fabs$f(x), z = x * x, more = z / (1 + ${m}sqrt$f(1 + z));
    const $T value = vector_log1p$f(size + (size > 0x1p60f ? 0 : more));
    return ${m}copysign$f(value + (size > 0x1p60f ? LN2$f : 0), x);
}

INLINE $T vector_acosh$f($T x) {
    const $T over = x - 1, more = ${m}sqrt$f(mad$f(over, over, 2 * over));
    const $T value = vector_log1p$f(over + (x > 0x1p60f ? 0 : more)) + (x > 0x1p60f ? LN2$f : 0);
    return x < 1 ? ${m}nan$f("") : value;
}

INLINE $T vector_atanh$f($T x) {
    const $T size = ${m}fabs$f(x);
    return ${m}copysign$f(0.5f * vector_log1p$f(2 * size / (1 - size)), x);
}

/* x + y, whose rounding error is added to `error`. The exponent of x is no less than that of y, or x is 0. */
INLINE f64 ordered_sum(f64 x, f64 y, f64 *error) {
    const f64 sum = x + y;
    *error += y - (sum - x);
    return sum;
}

/* log(x) + *low is good to 63 bits, which a power needs near the ends of its range. */
INLINE f64 long_log(f64 x, f64 *low) {
    f64 exponent;
    const f64 rest = log_parts(x, &exponent), below = 2 + rest, inverse = 1 / below, s = rest * inverse;
    const f64 s_low = (${m}fma(-s, below, rest) - s * (rest - (below - 2))) * inverse;
    const f64 z = s * s, cube = z * s, cube_low = mad(${m}fma(s, s, -z), s, ${m}fma(z, s, -cube));
    const f64 thirds = 0x1.5555555555555p-1, thirds_low = 0x1.5555555555555p-55, second = cube * thirds;
    f64 error = mad(cube_low, thirds, mad(cube, thirds_low, ${m}fma(cube, thirds, -second)));
    error = mad(2 * s_low, mad(z, z, z) + 1, error);
    error = mad(exponent, LN2_LOW, mad(cube * z, POLYNOMIAL(z, LONG_LOG), error));
    const f64 high = ordered_sum(ordered_sum(exponent * LN2_HIGH, 2 * s, &error), second, &error);
    *low = 0;
    return ordered_sum(high, error, low);
}

/* These carry more bits than they give, so that a power of ten has its exact logarithm. */
INLINE f64 vector_log10(f64 x) {
    f64 low;
    const f64 high = long_log(x, &low), factor = 0x1.bcb7b1526e50ep-2, factor_low = 0x1.95355baaafad3p-57;
    return log_or_limit(x, ${m}fma(high, factor, mad(high, factor_low, low * factor)));
}

INLINE f32 vector_log10f(f32 x) { return (f32)(vector_log(x) * 0x1.bcb7b1526e50ep-2); }

/* x^y, given |x|^y for the cases in which y log|x| is a number. */
INLINE $T signed_power$f($T x, $T y, $T power) {
    const $T size = ${m}fabs$f(x), half = 0.5f * y, nan = ${m}nan$f("");
    const $T of_one = ${m}fabs$f(y) == ${m}inf$f() ? 1 : power, plain = size == 1 ? of_one : power;
    const $T of_whole = ${m}copysign$f(plain, ${m}rint$f(half) == half ? 1 : x);
    const $T of_negative = size == ${m}inf$f() ? plain : nan, of_fraction = x < 0 ? of_negative : plain;
    const $T value = ${m}rint$f(y) == y ? of_whole : of_fraction;
    return (y == 0) | (x == 1) ? 1 : value;
}

/* The error before the last rounding is far below half an ulp, so a power that fits is exact. */
INLINE f64 vector_pow(f64 x, f64 y) {
    f64 low;
    const f64 size = ${m}fabs(x), high = log_or_limit(size, long_log(size, &low)), product = y * high;
    const f64 lost = mad(y, low, ${m}fma(y, high, -product));
    const f64 limited = at_least(at_most(product, EXP_LIMIT), -EXP_LIMIT);
    const f64 rounded = mad(limited, LOG2E, ROUNDER), k = rounded - ROUNDER;
    const f64 coarse = mad(k, -LN2_HIGH, limited);
    const f64 fine = mad(k, -LN2_LOW, ${m}fabs(product) < EXP_LIMIT ? lost : 0);
    const f64 r = coarse + fine, r_low = fine - (r - coarse);
    f64 error = mad(r * r, POLYNOMIAL(r, EXPM1), mad(r_low, r, r_low));
    const f64 near = ordered_sum(1, r, &error);
    return signed_power(x, y, scale(near + error, rounded, 0));
}

INLINE f32 vector_powf(f32 x, f32 y) {
    f32 exponent;
    f64 rounded;
    const f32 size = ${m}fabsf(x);
    const f64 near = log_of_rest(log_partsf(size, &exponent));
    const f64 product = y * mad(log_or_limitf(size, exponent), LN2, near);
    const f64 p = exp_parts(at_least(at_most(product, EXP_LIMITf), -EXP_LIMITf), &rounded);
    const f64 power = f64_from_bits((f64_bits(rounded) + 1023) << 52);
    return signed_powerf(x, y, (f32)mad(power, p, power));
}

/* NumPy's shortcuts for 2, 0.5, -1 and 1, and five more that keep to pow's error and special values. Clang leaves a
   loop scalar if it would have to branch around any of them. */
INLINE $T cheap_pow$f($T x, $T y, $T otherwise) {
    const $T size = ${m}fabs$f(x), square = x * x, cube = square * x, fourth = square * square;
    const $T base = (y != 0.5f) & (x + x == x) ? size : x, root = ${m}sqrt$f(base), product = base * root;
    const $T inverse = 1 / (y == -1 ? x : root), quotient = inverse / base;
    $T result = y == 1 ? x : otherwise;
    result = y == 2 ? square : result;
    result = y == 3 ? cube : result;
    result = y == 4 ? fourth : result;
    result = y == 0.5f ? root : result;
    result = y == 1.5f ? product : result;
    result = (y == -1) | (y == -0.5f) ? inverse : result;
    return y == -1.5f ? quotient : result;
}

INLINE $T vector_scalar_pow$f($T x, $T y) { return cheap_pow$f(x, y, vector_pow$f(x, y)); }
