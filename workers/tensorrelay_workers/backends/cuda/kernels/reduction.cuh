// A reduction or a softmax. It follows kernels/reduction.h.
//
// A thread reads a run at a time: up to RUN values of the first reduced dim that lie `spacing` apart, so that
// neighbouring runs start at neighbouring elements. `lanes` threads share the runs of one output, and a block
// takes a group of THREADS / lanes outputs. If groups are few, the runs are cut into pieces, whose totals a
// second launch merges.

struct Dim { i64 extent, stride[TENSORS]; };

struct Args {
    OPERANDS
    const total *from;  // If not null, `taken` totals for each output, which stand for its values.
    total *to;          // If not null, where the totals of the pieces go, in place of any output.
    i64 taken, groups, pieces, length;
    i64 lanes, lane_gap;  // Powers of two. The gap is that between the threads of one output.
    i64 outputs, count, runs, spacing, reduced, rank;
    Dim dim[MAX_RANK];  // The reduced ones, then the kept ones.
};

struct Place { i64 of[TENSORS]; };

INLINE u64 quotient(u64 a, u64 b) { return (a | b) >> 32 ? a / b : (u32)a / (u32)b; }

INLINE Place locate(const Args &a, Place place, int first, int last, u64 index) {
#pragma unroll 1
    for (int d = first; d < last; d++) {
        const u64 rest = d + 1 < last ? quotient(index, a.dim[d].extent) : 0;
        const i64 along = (i64)(index - rest * a.dim[d].extent);
#pragma unroll
        for (int t = 0; t < TENSORS; t++) place.of[t] += along * a.dim[d].stride[t];
        index = rest;
    }
    return place;
}

struct Run { value x[RUN]; int n; i64 at; };

INLINE Run fetch(const Args &a, Place place, i64 index) {
    if (a.reduced > 1) {
        const i64 outer = (i64)quotient(index, a.spacing);
        place = locate(a, place, 1, (int)a.reduced, outer);
        index -= outer * a.spacing;
    }
    const i64 left = a.reduced ? a.dim[0].extent - index : 1;
    Run run;
    run.n = RUN;
    if (left <= (RUN - 1) * a.spacing) run.n = (int)quotient(left - 1, a.spacing) + 1;
    run.at = place.of[OUTPUT] + index * a.dim[0].stride[OUTPUT];
    SCALARS(&a)
    // A short run repeats its last element, so that no branch stands between the loads.
#define LOAD(type, t)                                                                          \
    type loaded##t[RUN];                                                                       \
    {                                                                                          \
        const type *p = (const type *)a.first[t] + (place.of[t] + index * a.dim[0].stride[t]); \
        const i64 step = a.spacing * a.dim[0].stride[t];                                       \
        UNROLLED for (int i = 0; i < RUN; i++) {                                               \
            loaded##t[i] = *p;                                                                 \
            if (i + 1 < run.n) p += step;                                                      \
        }                                                                                      \
    }
#define READ(t) loaded##t[i]
#define OFFSET(t) (i64)a.first[t] + place.of[t] + (index + lesser(i, run.n - 1) * a.spacing) * a.dim[0].stride[t]
    INPUTS(LOAD)
#pragma unroll
    for (int i = 0; i < RUN; i++) run.x[i] = ELEMENT(READ, OFFSET);
    return run;
}

// Gives every thread the total of all the lanes of its output.
INLINE total share(const Args &a, total t) {
    __shared__ total offered[THREADS];
#pragma unroll 1
    for (int bit = (int)a.lane_gap; bit < (int)a.lane_gap * (int)a.lanes; bit *= 2) {
        total other;
        if (bit < 32) {
#define SHUFFLE(type, name) other.name = (type)__shfl_xor_sync(0xffffffffu, t.name, bit);
            FIELDS(SHUFFLE)
        } else {
            offered[threadIdx.x] = t;
            __syncthreads();
            other = offered[threadIdx.x ^ bit];
            __syncthreads();
        }
        t = merge(t, other);
    }
    return t;
}

extern "C" __global__ __launch_bounds__(THREADS) void NAME(const Args a) {
    const u32 lanes = (u32)a.lanes, width = THREADS / lanes;
    const u32 lane = a.lane_gap == 1 ? threadIdx.x & (lanes - 1) : threadIdx.x / width;
    const u32 column = a.lane_gap == 1 ? threadIdx.x / lanes : threadIdx.x & (width - 1);
    const i64 step = a.spacing * a.dim[0].stride[OUTPUT];
    result *const out = (result *)a.first[OUTPUT];
    for (i64 job = blockIdx.x; job < a.groups * a.pieces; job += gridDim.x) {
        const i64 piece = a.pieces > 1 ? (i64)quotient(job, a.groups) : 0;
        const i64 output = (job - piece * a.groups) * width + column;
        const bool live = output < a.outputs;
        const Place origin = locate(a, Place{}, (int)a.reduced, (int)a.rank, output);
        const i64 first = piece * a.length + lane, last = live ? lesser((piece + 1) * a.length, a.runs) : 0;
        total t = nothing();
        if (a.from) {
#pragma unroll 1
            for (i64 i = lane; live && i < a.taken; i += lanes) t = merge(t, a.from[output * a.taken + i]);
        } else {
#pragma unroll 1
            for (i64 index = first; index < last; index += lanes) {
                const Run run = fetch(a, origin, index);
                t = merge(t, gather(run.x, 1, run.n, run.at - origin.of[OUTPUT], step));
            }
        }
        t = share(a, t);
        if (a.to) {
            if (live && lane == 0) a.to[output * a.pieces + piece] = t;
            continue;
        }
#ifdef SOFTMAX
        const value scale = 1 / (value)t.sum;
#pragma unroll 1
        for (i64 index = first; index < last; index += lanes) {
            const Run run = fetch(a, origin, index);
#pragma unroll
            for (int i = 0; i < RUN; i++) {
                const result share_of_one = stored(exponential(run.x[i] - t.top) * scale);
                if (i < run.n) out[run.at + i * step] = share_of_one;
            }
        }
#else
        if (live && lane == 0) out[origin.of[OUTPUT]] = OUTCOME(t, (f64)a.count, a.divisor);
#endif
    }
}
