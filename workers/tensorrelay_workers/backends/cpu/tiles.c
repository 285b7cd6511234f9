/* How reduce.c and softmax.c walk a chain's values: a tile at a time, `height` rows of `width` columns.

   Rows follow a reduced dim. Columns follow a kept dim, or if they are `folded` a short reduced one, or
   there is just one. Vector loops run over lanes, each with a total of its own: `depth` rows side by side.

   A group is the outputs of one block of columns. If groups are few, their rows are cut into pieces:
   stage 0 leaves a total for each piece, and stage 1 merges those. A job is one piece of one group. */

struct dim { i64 extent, stride[TENSORS]; };

struct args {
    i64 part, parts;
    OPERANDS
    char *workspace;
    i64 stage, values, blocks, groups, pieces, length, rows, width, depth, height;
    i64 down; /* Whether the inputs are read down the rows rather than across the columns. */
    i64 few; /* The fewest rows, a power of two, that fill whole vectors. */
    i64 folded, kept, reduced;
    struct dim row, column, outer[]; /* The other kept dims, then the other reduced ones. */
};

#define LANES_OF(type, name) type name[MAX_LANES];
typedef struct { FIELDS(LANES_OF) } lanes;

struct job {
    i64 group, piece, width, outputs, origin[TENSORS], first, last;
    value *tile, *spare;
    i64 at[TENSORS], height; /* Of the current tile. */
};

#define ROLLED _Pragma("GCC unroll 1")
#define APART static __attribute__((noinline))
#ifdef __clang__
#define SELECTING
#define INTERLEAVED _Pragma("clang loop vectorize(assume_safety) interleave_count(4) unroll(disable)")
#define EACH(j, n) _Pragma("clang loop vectorize(assume_safety) interleave_count(1) unroll(disable)") \
    for (i64 j = 0; j < (n); j++)
#else
/* This pass of gcc turns a series of selections into branches, which it then cannot vectorise. */
#define SELECTING __attribute__((optimize("no-tree-pre")))
#define INTERLEAVED _Pragma("GCC ivdep")
#define EACH(j, n) _Pragma("GCC ivdep") for (i64 j = 0; j < (n); j++)
#endif

#define GET(type, name) t.name = all->name[j];
#define PUT(type, name) all->name[j] = t.name;
INLINE total get(const lanes *all, i64 j) { total t; FIELDS(GET) return t; }
INLINE void put(lanes *all, i64 j, total t) { FIELDS(PUT) }

/* Brings `n` lanes down to the first `outputs` by halves: `statement` merges lane `far` into lane `j`. */
#define HALVE(n, outputs, statement)                                                 \
    for (i64 left = (n) / (outputs); left > 1; left -= left / 2) {                   \
        const i64 gap = (left - left / 2) * (outputs), pairs = left / 2 * (outputs); \
        EACH(j, pairs) { const i64 far = j + gap; statement; }                       \
    }

INLINE void advance(i64 *at, const struct dim *dim, i64 steps) {
    for (int t = 0; t < TENSORS; t++) at[t] += steps * dim->stride[t];
}

INLINE void locate(i64 *at, const struct dim *dims, i64 rank, u64 index) {
    ROLLED for (i64 d = 0; d < rank; d++) {
        const u64 rest = d + 1 < rank ? index / dims[d].extent : 0;
        advance(at, dims + d, index - rest * dims[d].extent);
        index = rest;
    }
}

/* Moves to the tile that starts at the job's row `index`, unless it has ended. */
INLINE int seek(const struct args *a, struct job *job, i64 index) {
    if (index >= job->last) return 0;
    const i64 outer = a->reduced ? index / a->row.extent : 0, row = index - outer * a->row.extent;
    for (int t = 0; t < TENSORS; t++) job->at[t] = job->origin[t];
    advance(job->at, &a->row, row);
    locate(job->at, a->outer + a->kept, a->reduced, outer);
    job->height = lesser(a->height, lesser(a->row.extent - row, job->last - index));
    return 1;
}
#define EACH_TILE for (i64 index = job->first; seek(a, job, index); index += job->height)

/* The only copy of the chain: `lines` lines of `n` values. */
APART void evaluate(const struct args *a, const i64 *at, value *RESTRICT to, i64 n, i64 lines) {
    const struct dim *inner = a->down ? &a->row : &a->column, *next = a->down ? &a->column : &a->row;
    int joined = 1;
    SCALARS(a)
#define STEPS(t)                                                               \
    const i64 step##t = STEP_##t(inner->stride[t]), jump##t = next->stride[t]; \
    joined &= jump##t == n * step##t;
#define OPEN(type, t) const type *p##t = (const type *)a->first[t] + at[t]; STEPS(t)
#define COUNT(t) i64 p##t = (i64)a->first[t] + at[t]; STEPS(t)
#define READ(t) p##t[i * step##t]
#define OFFSET(t) p##t + i * step##t
#define NEXT(t) p##t += jump##t;
#define JUMP(type, t) NEXT(t)
    INPUTS(OPEN)
    OFFSETS(COUNT)
    if (joined) n *= lines, lines = 1;
    ROLLED for (; lines > 0; lines--, to += n) {
#ifdef __clang__
#pragma clang loop interleave_count(2) unroll(disable)
#endif
        for (i64 i = 0; i < n; i++) to[i] = ELEMENT(READ, OFFSET);
        INPUTS(JUMP)
        OFFSETS(NEXT)
    }
}

/* Transposes `lines` lines of `n` elements, in squares of four where it can. The last squares may overlap. */
#define TURN(name, type)                                                                                     \
    APART void name(const type *RESTRICT from, i64 gap, type *RESTRICT to, i64 pitch, i64 lines, i64 n) {    \
        typedef type four __attribute__((vector_size(4 * sizeof(type)), aligned(sizeof(type)), may_alias));  \
        if (lines < 4 || n < 4) {                                                                            \
            const int few = lines < n;                                                                       \
            const i64 count = few ? n : lines, in = few ? 1 : gap, out = few ? pitch : 1;                    \
            ROLLED for (i64 k = 0; k < (few ? lines : n); k++, from += few ? gap : 1, to += few ? 1 : pitch) \
                _Pragma("GCC unroll 4") for (i64 i = 0; i < count; i++) to[i * out] = from[i * in];          \
            return;                                                                                          \
        }                                                                                                    \
        ROLLED for (i64 line = 0; line < lines; line += 4) ROLLED for (i64 i = 0; i < n; i += 4) {           \
            const i64 top = lesser(line, lines - 4), left = lesser(i, n - 4);                                \
            const type *p = from + top * gap + left;                                                         \
            type *q = to + left * pitch + top;                                                               \
            const four w = *(const four *)p, x = *(const four *)(p + gap);                                   \
            const four y = *(const four *)(p + 2 * gap), z = *(const four *)(p + 3 * gap);                   \
            *(four *)q = ZIP(0, ZIP(0, w, y), ZIP(0, x, z));                                                 \
            *(four *)(q + pitch) = ZIP(2, ZIP(0, w, y), ZIP(0, x, z));                                       \
            *(four *)(q + 2 * pitch) = ZIP(0, ZIP(2, w, y), ZIP(2, x, z));                                   \
            *(four *)(q + 3 * pitch) = ZIP(2, ZIP(2, w, y), ZIP(2, x, z));                                   \
        }                                                                                                    \
    }
#define ZIP(i, a, b) __builtin_shufflevector(a, b, i, i + 4, i + 1, i + 5)
#ifdef STRUCT_VALUES
APART void turn_values(const value *RESTRICT from, i64 gap, value *RESTRICT to, i64 pitch, i64 lines, i64 n) {
    ROLLED for (i64 line = 0; line < lines; line++)
        ROLLED for (i64 i = 0; i < n; i++) to[i * pitch + line] = from[line * gap + i];
}
#else
TURN(turn_values, value)
#endif

/* Where the tile starts in the input, if the chain is BARE. */
INLINE const value *first_value(const struct args *a, const struct job *job) {
    return (const value *)a->first[0] + job->at[0];
}

/* Whether tensor `t` has the tile's elements one after another, row after row. */
INLINE int is_in_order(const struct args *a, const struct job *job, int t) {
    return a->row.stride[t] == job->width && (job->width == 1 || a->column.stride[t] == 1);
}

/* The current tile, row after row. */
INLINE const value *fetch(const struct args *a, const struct job *job) {
    const i64 width = job->width, height = job->height;
    if (BARE && is_in_order(a, job, 0)) return first_value(a, job);
    if (!a->down) {
        evaluate(a, job->at, job->tile, width, height);
    } else if (width == 1) {
        evaluate(a, job->at, job->tile, height, 1);
    } else {
        evaluate(a, job->at, job->spare, height, width);
        turn_values(job->spare, height, job->tile, width, width, height);
    }
    return job->tile;
}

APART void clear(lanes *all, i64 n) { EACH(j, n) put(all, j, nothing()); }

INLINE total *totals_of(const struct args *a, i64 group, i64 piece) {
    return (total *)a->workspace + (group * a->pieces + piece) * a->width;
}

APART void leave(const struct args *a, const struct job *job, const lanes *all) {
    total *totals = totals_of(a, job->group, job->piece);
    ROLLED for (i64 j = 0; j < job->outputs; j++) totals[j] = get(all, j);
}

APART void collect(const struct args *a, const struct job *job, lanes *all) {
    ROLLED for (i64 j = 0; j < job->outputs; j++) {
        total t = nothing();
        ROLLED for (i64 piece = 0; piece < a->pieces; piece++)
            t = merge(t, totals_of(a, job->group, piece)[j]);
        put(all, j, t);
    }
}

static void work(const struct args *a, struct job *job);

#define JOIN(a, b) a##b
#define PART_OF(name) JOIN(name, _part)
void PART_OF(NAME)(const struct args *a) {
    const i64 jobs = a->groups * a->pieces, end = jobs * (a->part + 1) / a->parts;
    struct job job;
    job.tile = (value *)(a->workspace + a->part * WORKSPACE_BYTES + WORKSPACE_BYTES / 2);
    job.spare = job.tile + (a->height * a->width + 63) / 64 * 64;
    for (i64 index = jobs * a->part / a->parts; index < end; index++) {
        job.piece = a->pieces > 1 ? index / a->groups : 0;
        job.group = index - job.piece * a->groups;
        const i64 outer = a->blocks > 1 ? job.group / a->blocks : job.group;
        const i64 column = (job.group - outer * a->blocks) * a->width;
        for (int t = 0; t < TENSORS; t++) job.origin[t] = column * a->column.stride[t];
        locate(job.origin, a->outer, a->kept, outer);
        job.width = lesser(a->width, a->column.extent - column);
        job.outputs = a->folded ? 1 : job.width;
        job.first = job.piece * a->length;
        job.last = lesser(job.first + a->length, a->rows);
        work(a, &job);
    }
}
