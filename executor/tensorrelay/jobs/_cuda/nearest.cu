// Labels each row with its nearest centre, the first of any that tie. It is a tiled matrix product whose sums never
// leave their registers: a thread has 8 rows by 8 centres of them, and keeps only each row's best so far.
//
// DATA is the rows' type, and REAL that of the centres and the sums. ACROSS threads share a row. Without
// BY_DIFFERENCES, `halves` has half of each centre's squared length, from which the product is subtracted.
constexpr int SIDE = 8, DEPTH = 64 / sizeof(REAL), ROWS = THREADS / ACROSS * SIDE, CENTRES = ACROSS * SIDE;

struct alignas(16) Four {
    REAL at[4];
};

// Lines are stored transposed, so that a thread reads four at once. The spare Four spreads the stores over the banks.
template <int LINES> struct Tile {
    Four by_column[DEPTH][LINES / 4 + 1];

    template <typename From> __device__ __forceinline__ void load(const From *corner, int64_t lines, int64_t columns, int64_t dim) {
        constexpr int STEP = THREADS / DEPTH;
        const int column = threadIdx.x % DEPTH, first = threadIdx.x / DEPTH;
        const int present = column >= columns ? 0 : lines < LINES ? (int)lines : LINES;
        const From *from = corner + first * dim + column;
#pragma unroll
        for (int i = 0; i < LINES / STEP; i++, from += STEP * dim) {
            const int line = first + i * STEP;
            by_column[column][line / 4].at[line % 4] = line < present ? (REAL)*from : (REAL)0;
        }
    }

    // A thread's lines are two runs of four, half a tile apart, so that neighbours read neighbouring words.
    static __device__ __forceinline__ int line(int thread, int i) { return i / 4 * (LINES / 2) + 4 * thread + i % 4; }

    __device__ __forceinline__ void read(int column, int thread, REAL (&values)[SIDE]) const {
        const Four low = by_column[column][thread], high = by_column[column][LINES / 8 + thread];
#pragma unroll
        for (int i = 0; i < 4; i++) values[i] = low.at[i], values[4 + i] = high.at[i];
    }
};

__global__ void __launch_bounds__(THREADS)
nearest(const DATA *x, const REAL *centres, const REAL *halves, int32_t *labels, int64_t n, int64_t k, int64_t dim) {
    __shared__ Tile<ROWS> of_rows;
    __shared__ Tile<CENTRES> of_centres;
    const int across = threadIdx.x % ACROSS, down = threadIdx.x / ACROSS;
    const int64_t top = (int64_t)blockIdx.x * ROWS;
    REAL least[SIDE];
    int label[SIDE];
#pragma unroll
    for (int i = 0; i < SIDE; i++) least[i] = (REAL)__longlong_as_double(0x7ff0000000000000), label[i] = 0;

    for (int64_t left = 0; left < k; left += CENTRES) {
        REAL sums[SIDE][SIDE] = {};
        for (int64_t done = 0; done < dim; done += DEPTH) {
            of_rows.load(x + top * dim + done, n - top, dim - done, dim);
            of_centres.load(centres + left * dim + done, k - left, dim - done, dim);
            __syncthreads();
            const int columns = dim - done < DEPTH ? (int)(dim - done) : DEPTH;
#pragma unroll 4
            for (int column = 0; column < columns; column++) {
                REAL row[SIDE], centre[SIDE];
                of_rows.read(column, down, row);
                of_centres.read(column, across, centre);
#pragma unroll
                for (int i = 0; i < SIDE; i++)
#pragma unroll
                    for (int j = 0; j < SIDE; j++)
                        sums[i][j] += BY_DIFFERENCES ? (row[i] - centre[j]) * (row[i] - centre[j]) : row[i] * centre[j];
            }
            __syncthreads();
        }
#pragma unroll
        for (int j = 0; j < SIDE; j++) {
            const int64_t centre = left + Tile<CENTRES>::line(across, j);
            if (centre >= k) continue;
            const REAL half = BY_DIFFERENCES ? 0 : halves[centre];
#pragma unroll
            for (int i = 0; i < SIDE; i++) {
                const REAL distance = BY_DIFFERENCES ? sums[i][j] : half - sums[i][j];
                if (distance < least[i]) least[i] = distance, label[i] = (int)centre;
            }
        }
    }

#pragma unroll
    for (int i = 0; i < SIDE; i++) {
#pragma unroll
        for (int gap = 1; gap < ACROSS; gap *= 2) {
            const REAL distance = __shfl_xor_sync(0xffffffffu, least[i], gap);
            const int other = __shfl_xor_sync(0xffffffffu, label[i], gap);
            if (distance < least[i] || (distance == least[i] && other < label[i])) least[i] = distance, label[i] = other;
        }
        const int64_t row = top + Tile<ROWS>::line(down, i);
        if (across == 0 && row < n) labels[row] = label[i];
    }
}
