// Scores each query's nominees in float64 by the metric's definition, as `Metric.score` does, with a warp for each.
// The order of a sum depends only on `dim`, so equal rows tie wherever they lie.
//
// `nominees` is (queries, nominated): the tiles' side by side, `each` from a tile of `step` rows. `places` is
// (queries, width), and picks from those. Rows of one byte a value have `scales`, and if `directed` also `along`.
enum Metric { INNER_PRODUCT, COSINE, SQUARED_DISTANCE };
constexpr int WARP = 32;

static __device__ __forceinline__ double value_at(const void *values, int itemsize, int64_t at) {
    if (itemsize == 1) return ((const int8_t *)values)[at];
    return itemsize == 4 ? ((const float *)values)[at] : ((const double *)values)[at];
}

static __device__ __forceinline__ double warp_sum(double sum) {
    for (int gap = 1; gap < WARP; gap *= 2) sum += __shfl_xor_sync(0xffffffffu, sum, gap);
    return sum;
}

__global__ void rescore(
    const void *rows, int itemsize, const void *scales, bool directed, const void *along, const void *direction,
    const void *queries, int query_itemsize, int64_t dim, int metric,
    const int64_t *nominees, int64_t nominated, int64_t each, int64_t step,
    const int64_t *places, int64_t width, int64_t pairs, int64_t *indices, double *scores
) {
    const int64_t pair = ((int64_t)blockIdx.x * blockDim.x + threadIdx.x) / WARP, query = pair / width;
    if (pair >= pairs) return;
    const int64_t place = places[pair], row = place / each * step + nominees[query * nominated + place];
    const double scale = itemsize == 1 ? value_at(scales, 4, row) : 1, offset = directed ? value_at(along, 8, row) : 0;

    double sum = 0, of_row = 0, of_query = 0;
    for (int64_t column = threadIdx.x % WARP; column < dim; column += WARP) {
        double x = value_at(rows, itemsize, row * dim + column) * scale;
        if (directed) x += offset * value_at(direction, 8, column);
        const double q = value_at(queries, query_itemsize, query * dim + column);
        sum += metric == SQUARED_DISTANCE ? (x - q) * (x - q) : x * q;
        if (metric == COSINE) of_row += x * x, of_query += q * q;
    }
    sum = warp_sum(sum);
    if (metric == COSINE) {
        const double lengths = sqrt(warp_sum(of_row)) * sqrt(warp_sum(of_query));
        sum = lengths > 0 ? sum / lengths : 0;
    }
    if (threadIdx.x % WARP == 0) indices[pair] = row, scores[pair] = metric == SQUARED_DISTANCE ? -sum : sum;
}
