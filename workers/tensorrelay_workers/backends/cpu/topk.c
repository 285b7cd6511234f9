/* The best k of each row. The planner defines `element`, `key` and `order`, which maps an element to a
   signed key that sorts as it does.

   One pass compares blocks of the row with a bar, the key that an element must beat to matter, and almost
   every block fails in a few vector instructions. What passes is kept in order of arrival among equals,
   which gives ties to the lowest index. */

struct args {
    i64 part, parts;
    const element *x;
    element *values;
    i64 *indices;
    char *workspace;
    i64 workspace_bytes, capacity, flip, n, k, rows, offset[3], step[3], rank;
    struct { i64 extent, stride[3]; } dim[];
};

typedef struct { key key; i64 index; } entry;

enum { BLOCK = 32, FEW_GROUPS = 32, MANY_GROUPS = 96, SAMPLE = 8192 };
#define ROLLED _Pragma("GCC unroll 1")

/* Stable, best first, and linear in `count` whatever the data. */
static void radix_sort(entry *list, entry *spare, i64 count) {
    entry *from = list, *to = spare;
    for (int shift = 0; shift < 8 * (int)sizeof(key); shift += 8) {
        const int invert = shift == 8 * (int)sizeof(key) - 8 ? 0x7f : 0xff;
        i64 starts[256] = {0};
        for (i64 i = 0; i < count; i++) starts[(u8)(from[i].key >> shift) ^ invert]++;
        if (starts[(u8)(from[0].key >> shift) ^ invert] == count) continue;
        for (i64 digit = 0, total = 0; digit < 256; digit++) {
            const i64 here = starts[digit];
            starts[digit] = total;
            total += here;
        }
        for (i64 i = 0; i < count; i++) to[starts[(u8)(from[i].key >> shift) ^ invert]++] = from[i];
        entry *const filled = to;
        to = from;
        from = filled;
    }
    if (from != list) __builtin_memcpy(list, from, count * sizeof(entry));
}

/* Puts `item` into a sorted list whose place `last` is free. */
INLINE void insert(entry *list, i64 last, entry item) {
    for (; last > 0 && list[last - 1].key < item.key; last--) list[last] = list[last - 1];
    list[last] = item;
}

/* A bar that k elements are known to beat: just under the k-th best of the maxima of interleaved groups.
   It spares most of the insertions that the start of a row would cause. */
INLINE key opening_bar(const element *x, i64 n, i64 k, key flip, int groups) {
    if (n < 4 * groups) return LOWEST;
    key maxima[MANY_GROUPS], bar = LOWEST;
    for (int j = 0; j < groups; j++) maxima[j] = LOWEST;
    for (i64 i = 0; i + groups <= n && i < SAMPLE; i += groups)
        for (int j = 0; j < groups; j++) {
            const key each = order(x[i + j]) ^ flip;
            maxima[j] = each > maxima[j] ? each : maxima[j];
        }
    ROLLED for (int j = 0; j < groups; j++) {
        int as_good = 0;
        for (int other = 0; other < groups; other++) as_good += maxima[other] >= maxima[j];
        const key proven = as_good >= k ? maxima[j] : LOWEST;
        bar = proven > bar ? proven : bar;
    }
    return bar > LOWEST ? bar - 1 : bar;
}

/* Leaves the best k at the head of `list`. With a capacity of 0 the list is always sorted; otherwise it
   fills up to the capacity, and is sorted and cut back to k each time. */
INLINE void select_row(const struct args *a, const element *x, i64 step, entry *list) {
    const i64 n = a->n, k = a->k, capacity = a->capacity;
    const key flip = (key)a->flip;
    key bar = LOWEST;
    if (step == 1 && 2 * k <= FEW_GROUPS) bar = opening_bar(x, n, k, flip, FEW_GROUPS);
    else if (step == 1 && k <= MANY_GROUPS) bar = opening_bar(x, n, k, flip, MANY_GROUPS);
    i64 count = 0;
    for (; count < k; count++) {
        const entry item = {order(x[count * step]) ^ flip, count};
        if (capacity) list[count] = item;
        else insert(list, count, item);
    }
    if (!capacity && list[k - 1].key > bar) bar = list[k - 1].key;

    for (i64 i = k; i < n; i += BLOCK) {
        u32 hits = 0;
        if (i + BLOCK <= n) {
            ROLLED for (u32 j = 0; j < BLOCK; j++)
                hits |= (u32)((order(x[(i + j) * step]) ^ flip) > bar) << j;
        } else {
            hits = (1u << (n - i)) - 1;
        }
        for (; hits; hits &= hits - 1) {
            const i64 index = i + __builtin_ctz(hits);
            const entry item = {order(x[index * step]) ^ flip, index};
            if (item.key <= bar) continue;
            if (capacity) {
                list[count++] = item;
                if (count < capacity) continue;
                radix_sort(list, list + capacity, count);
                count = k;
            } else {
                insert(list, k - 1, item);
            }
            if (list[k - 1].key > bar) bar = list[k - 1].key;
        }
    }
    if (capacity) radix_sort(list, list + capacity, count);
}

void topk_part(const struct args *a) {
    entry *list = (entry *)(a->workspace + a->part * a->workspace_bytes);
    for (i64 row = a->rows * a->part / a->parts; row < a->rows * (a->part + 1) / a->parts; row++) {
        i64 at[3] = {a->offset[0], a->offset[1], a->offset[2]};
        for (i64 d = a->rank - 1, rest = row; d >= 0; rest /= a->dim[d--].extent)
            for (int t = 0; t < 3; t++) at[t] += rest % a->dim[d].extent * a->dim[d].stride[t];
        const element *x = a->x + at[0];
        if (a->step[0] == 1) select_row(a, x, 1, list);
        else select_row(a, x, a->step[0], list);
        for (i64 i = 0; i < a->k; i++) {
            a->values[at[1] + i * a->step[1]] = x[list[i].index * a->step[0]];
            a->indices[at[2] + i * a->step[2]] = list[i].index;
        }
    }
}
