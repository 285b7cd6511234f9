/* out[o, i, j] = out[o, i - 1, j] + x[o, i, j], from carry[o, j] if there is one. Both are contiguous. */
struct args {
    void *out;
    const void *x, *carry;
    i64 is_float, itemsize, outer, length, inner;
};

#define RUNNING_SUMS(T)                                                                 \
    static void running_##T(const struct args a) {                                      \
        for (i64 o = 0; o < a.outer; o++) {                                             \
            const T *RESTRICT x = (const T *)a.x + o * a.length * a.inner;              \
            T *out = (T *)a.out + o * a.length * a.inner;                               \
            for (i64 j = 0; j < a.inner; j++)                                           \
                out[j] = a.carry ? ((const T *)a.carry)[o * a.inner + j] + x[j] : x[j]; \
            if (a.inner == 1) {                                                         \
                T sum = *out;                                                           \
                for (i64 i = 1; i < a.length; i++) out[i] = sum += x[i];                \
            } else                                                                      \
                for (i64 at = a.inner; at < a.length * a.inner; at++)                   \
                    out[at] = out[at - a.inner] + x[at];                                \
        }                                                                               \
    }

RUNNING_SUMS(u32)
RUNNING_SUMS(u64)
RUNNING_SUMS(f32)
RUNNING_SUMS(f64)

void running_sums(const struct args *a) {
    if (a->is_float) a->itemsize == 4 ? running_f32(*a) : running_f64(*a);
    else a->itemsize == 4 ? running_u32(*a) : running_u64(*a);
}
