// Converts a panel of an 8-bit operand to the 16-bit floats that tensor cores take, which hold it exactly.
// A thread writes eight neighbours. The lines of `wide` are padded to a multiple of that.
struct Args {
    const NARROW *narrow;
    WIDE *wide;
    i64 batches, lines, length, batch_step, line_step, step, pitch;
};

KERNEL matmul_widen(const Args a) {
    const i64 across = tiles(a.length, 8), count = a.batches * a.lines * across;
    for (i64 i = (i64)blockIdx.x * THREADS + threadIdx.x; i < count; i += (i64)gridDim.x * THREADS) {
        const i64 line = i / across, first = (i - line * across) * 8, batch = line / a.lines;
        const NARROW *from = a.narrow + batch * a.batch_step + (line - batch * a.lines) * a.line_step;
        const Line<NARROW, 8> read = load_some<8, LINE>(from + first * a.step, a.step, a.length - first);
        Line<WIDE, 8> written;
#pragma unroll
        for (int j = 0; j < 8; j++) written.at[j] = WIDEN(read.at[j]);
        *(Line<WIDE, 8> *)(a.wide + line * a.pitch + first) = written;
    }
}
