// A replay's `until`, decided on the device. One thread runs it.

#ifdef __CUDACC_RTC__
extern "C" __device__ __cudart_builtin__ void cudaGraphSetConditional(unsigned long long handle, unsigned value);
#endif

struct State {
    i64 is_set, iterations;
};

struct Arguments {
    State *state;
    u64 condition;  // Not 0: that of the node behind this kernel. 0: the iteration is over.
    const u8 *flag;
    i64 nbytes;
    i64 part;  // For floats, the bytes of each. The last has the sign, and -0.0 is not set.
};

KERNEL gate(Arguments a) {
    if (a.condition) {
        cudaGraphSetConditional(a.condition, !a.state->is_set);
    } else if (!a.state->is_set) {
        a.state->iterations += 1;
        for (i64 at = 0; at < a.nbytes; at++)
            if (a.flag[at] & (a.part && (at + 1) % a.part == 0 ? 0x7f : 0xff)) a.state->is_set = 1;
    }
}
