/* Merges or finishes the totals that `reduce` left unfinished, in C and in CUDA C. It follows reduction.h. */

struct totals {
    const total *first, *second; /* With no `second`, the output gets the answers. */
    void *output;                /* It may be `first` or `second`. */
    i64 n;
    f64 count, divisor;
};

INLINE void one(const struct totals *a, i64 i) {
    if (a->second) ((total *)a->output)[i] = merge(a->first[i], a->second[i]);
    else ((result *)a->output)[i] = OUTCOME(a->first[i], a->count, a->divisor);
}

#ifdef __cplusplus
extern "C" __global__ void NAME(const totals a) {
    for (i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x; i < a.n; i += (i64)gridDim.x * blockDim.x) {
        one(&a, i);
    }
}
#else
void NAME(const struct totals *a) {
    for (i64 i = 0; i < a->n; i++) one(a, i);
}
#endif
