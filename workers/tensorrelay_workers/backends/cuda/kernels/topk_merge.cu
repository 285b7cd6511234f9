// Merges neighbouring sorted runs in pairs. An element's place is its place in its own run plus the number of
// the other run's elements that come before it; of equals, the earlier run's come first.
KERNEL topk_merge(const Args a) {
    for (i64 i = (i64)blockIdx.x * THREADS + threadIdx.x; i < a.rows * a.n; i += (i64)gridDim.x * THREADS) {
        const i64 row = i / a.n, position = i % a.n, own = position / a.run;
        const Offsets<3> at = locate(a.row_axes, row);
        const BITS *x = a.x + at.of[0];
        const KEY key = key_of(a, x[position]);
        const i64 first = lesser((own ^ 1) * a.run, a.n);
        i64 low = first, high = lesser(first + a.run, a.n);
        while (low < high) {
            const i64 middle = (low + high) / 2;
            const KEY other = key_of(a, x[middle]);
            if (other > key || (other == key && own % 2)) low = middle + 1;
            else high = middle;
        }
        const i64 place = position - own * a.run + low - first;
        if (place < a.keep) emit(a, row, at, position, own / 2 * a.keep + place);
    }
}
