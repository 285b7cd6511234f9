// What a kernel takes from CUDA, for the host. runtime.c has the other half.
struct ShimIndex { unsigned x, y, z; };
extern "C" {
extern ShimIndex shim_thread, shim_block, shim_block_size, shim_grid_size;
int shim_barrier(int vote);
unsigned long long shim_shuffle(unsigned mask, unsigned long long value, unsigned lane);
float sqrtf(float);
double sqrt(double);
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
// Blocks run one at a time, so statics are shared by one block. The section lets the runtime spoil them first.
#define __shared__ static __attribute__((section("shim_shared"), retain, used))
__shared__ char shim_never_empty;

static inline void __syncthreads() { shim_barrier(0); }
static inline int __syncthreads_or(int vote) { return shim_barrier(vote) != 0; }

template <typename T> static inline T __shfl_xor_sync(unsigned mask, T value, int lanes) {
    unsigned long long bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    bits = shim_shuffle(mask, bits, threadIdx.x ^ lanes);
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

static inline unsigned atomicAdd(unsigned *total, unsigned more) { return (*total += more) - more; }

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

template <typename Args> static Args shim_parameter(void (*)(Args));

#define SHIM_EXPORT(kernel)                                                                                   \
    extern "C" {                                                                                              \
    void kernel##_entry(const void *packed) { kernel(*(const decltype(shim_parameter(kernel)) *)packed); }    \
    unsigned long kernel##_parameter_bytes = sizeof shim_parameter(kernel);                                   \
    char *kernel##_shared[2] = {__start_shim_shared, __stop_shim_shared};                                     \
    }
