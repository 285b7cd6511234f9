// What a kernel takes from CUDA, for the host. runtime.c has the other half.
typedef __SIZE_TYPE__ size_t;
struct ShimIndex { unsigned x, y, z; };
extern "C" {
extern ShimIndex shim_thread, shim_block, shim_block_size, shim_grid_size;
int shim_barrier(int vote);
unsigned long long shim_shuffle(unsigned mask, unsigned long long value, unsigned lane);
#define SHIM_UNARY(name) float name##f(float); double name(double);
#define SHIM_BINARY(name) float name##f(float, float); double name(double, double);
SHIM_UNARY(sqrt) SHIM_UNARY(fabs) SHIM_UNARY(exp) SHIM_UNARY(expm1) SHIM_UNARY(log) SHIM_UNARY(log1p)
SHIM_UNARY(log2) SHIM_UNARY(sin) SHIM_UNARY(cos) SHIM_UNARY(tan) SHIM_UNARY(tanh) SHIM_UNARY(erf)
SHIM_UNARY(floor) SHIM_UNARY(ceil) SHIM_UNARY(trunc) SHIM_UNARY(rint) SHIM_BINARY(pow) SHIM_BINARY(atan2)
SHIM_UNARY(log10) SHIM_UNARY(asin) SHIM_UNARY(acos) SHIM_UNARY(atan) SHIM_UNARY(sinh) SHIM_UNARY(cosh)
SHIM_UNARY(asinh) SHIM_UNARY(acosh) SHIM_UNARY(atanh) SHIM_BINARY(hypot) SHIM_BINARY(copysign) SHIM_BINARY(fmod)
SHIM_UNARY(exp2) SHIM_UNARY(cbrt) SHIM_UNARY(erfc) float ldexpf(float, int); double ldexp(double, int);
extern char *shim_dynamic;
extern char __start_shim_shared[], __stop_shim_shared[];
}

#define threadIdx shim_thread
#define blockIdx shim_block
#define blockDim shim_block_size
#define gridDim shim_grid_size
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
// Blocks run one at a time, so statics are shared by one block. The section lets the runtime poison them first.
#define __shared__ static __attribute__((section("shim_shared"), retain, used))
__shared__ char shim_never_empty;

static inline void __syncthreads() { shim_barrier(0); }
static inline int __syncthreads_or(int vote) { return shim_barrier(vote) != 0; }

template <typename T> static inline T __shfl_sync(unsigned mask, T value, int lane) {
    unsigned long long bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    bits = shim_shuffle(mask, bits, lane);
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

static inline int shim_lane() { return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32; }
template <typename T> static inline T __shfl_xor_sync(unsigned mask, T value, int lanes) {
    return __shfl_sync(mask, value, shim_lane() ^ lanes);
}

static inline unsigned __ballot_sync(unsigned mask, int vote) {
    unsigned votes = (unsigned)(vote != 0) << shim_lane();
    for (int gap = 1; gap < 32; gap *= 2) votes |= __shfl_xor_sync(mask, votes, gap);
    return votes;
}

static inline int __ffs(int bits) { return __builtin_ffs(bits); }
static inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }

// No other thread runs between two barriers.
template <typename T> static inline T shim_exchange(T *at, T value) { const T old = *at; *at = value; return old; }
template <typename T, typename U> static inline T atomicAdd(T *at, U more) { return shim_exchange<T>(at, *at + more); }
template <typename T> static inline T atomicMax(T *at, T value) { return shim_exchange(at, *at > value ? *at : value); }
template <typename T> static inline T atomicCAS(T *at, T old, T value) { return shim_exchange(at, *at == old ? value : *at); }

static inline void cudaGraphSetConditional(unsigned long long handle, unsigned value) { *(unsigned *)handle = value; }

static inline int __dp4a(int x, int y, int sum) {
    unsigned total = sum;
    for (int shift = 0; shift < 32; shift += 8) total += (signed char)(x >> shift) * (signed char)(y >> shift);
    return (int)total;
}

template <typename T> struct ShimChecked {
    T *pointer;
    ShimChecked(const void *address) : pointer((T *)address) {
        if ((unsigned long)address % alignof(T)) __builtin_trap();
    }
    T &operator*() const { return *pointer; }
};

// Arguments come one after another, each padded to eight bytes.
template <typename T> static const T &shim_take(const char *&packed) {
    const T *value = (const T *)packed;
    packed += (sizeof(T) + 7) / 8 * 8;
    return *value;
}

template <typename Kernel> struct ShimCall;
template <typename... Args> struct ShimCall<void(Args...)> {
    struct Sizes { size_t count = sizeof...(Args), each[sizeof...(Args) + 1] = {sizeof(Args)...}; };
    ShimCall(void (*kernel)(Args...), const Args &...args) { kernel(args...); }
    // Braces, unlike a call's brackets, take their items in order.
    static void run(void (*kernel)(Args...), const char *packed) { ShimCall{kernel, shim_take<Args>(packed)...}; }
};

#define SHIM_EXPORT(kernel)                                                                                   \
    extern "C" {                                                                                              \
    void kernel##_entry(const char *packed) { ShimCall<decltype(kernel)>::run(kernel, packed); }              \
    ShimCall<decltype(kernel)>::Sizes kernel##_parameters{};                                                  \
    char *kernel##_shared[2] = {__start_shim_shared, __stop_shim_shared};                                     \
    }
