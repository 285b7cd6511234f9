/* A reduction, over the tiles of tiles.c. */

/* Gives each of `n` lanes `rows` values, so many `times`. Lane j's first is at `position + offsets[j]`. */
#define ABSORB(name, rows)                                                                                \
    APART SELECTING void name(lanes *RESTRICT all, i64 n, i64 times, const value *x, i64 pitch,           \
                              const i64 *offsets, i64 position, i64 step) {                               \
        ROLLED for (; times > 0; times--, x += rows * pitch, position += rows * step) {                   \
            EACH(j, n) {                                                                                  \
                put(all, j, merge(get(all, j), gather(x + j, pitch, rows, position + offsets[j], step))); \
            }                                                                                             \
        }                                                                                                 \
    }
ABSORB(absorb_runs, RUN)
ABSORB(absorb_one, 1)

static void sweep(const struct args *a, struct job *job, lanes *all) {
    const i64 width = job->width, step = a->row.stride[OUTPUT];
    i64 offsets[MAX_LANES];
#if LOCATES
    const i64 sideways = a->folded ? a->column.stride[OUTPUT] : 0;
    EACH(j, width) offsets[j] = j * sideways;
    for (i64 known = 1; known < a->depth; known *= 2) {
        const i64 more = lesser(known, a->depth - known) * width;
        EACH(j, more) offsets[known * width + j] = offsets[j] + known * step;
    }
#endif
    clear(all, a->depth * width);
    EACH_TILE {
        const int wide = BARE && !a->down && a->depth == 1 && a->column.stride[0] == 1;
        const i64 pitch = wide ? a->row.stride[0] : width;
        const value *tile = wide ? first_value(a, job) : fetch(a, job);
        for (i64 row = 0, left; (left = job->height - row) > 0;) {
            const i64 position = job->at[OUTPUT] - job->origin[OUTPUT] + row * step;
            const i64 rows = left < RUN * a->few ? 1 : RUN, most = left / rows;
            const i64 depth = most >= a->depth ? a->depth : most > a->few ? most & -a->few : most;
            const i64 times = depth == a->depth ? most >> __builtin_ctzll(depth) : 1;
            (rows == 1 ? absorb_one : absorb_runs)(all, depth * width, times, tile + row * pitch,
                                                   depth * pitch, offsets, position, depth * step);
            row += depth * rows * times;
        }
    }
    HALVE(a->depth * width, job->outputs, put(all, j, merge(get(all, j), get(all, far))))
}

static void work(const struct args *a, struct job *job) {
    lanes all __attribute__((aligned(64)));
    if (a->stage) {
        if (job->piece) return;
        collect(a, job, &all);
    } else {
        sweep(a, job, &all);
        if (a->pieces > 1) return leave(a, job, &all);
    }
    result *RESTRICT out = (result *)a->first[OUTPUT] + job->origin[OUTPUT];
    const i64 outputs = job->outputs, stride = a->column.stride[OUTPUT];
    const f64 count = (f64)a->values, divisor = a->divisor;
    ROLLED for (i64 j = 0; j < outputs; j++) out[j * stride] = OUTCOME(get(&all, j), count, divisor);
}
