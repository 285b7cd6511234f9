/* How complex numbers are stored, in C and in CUDA C. helpers.py explains the form.

   A complex64 is held as its bits. Clang would pass a struct of two floats as a vector, and it vectorises no
   loop that has one already. */

typedef struct { f64 re, im; } c128;

INLINE f64 real_part(c128 z) { return z.re; }

INLINE f64 imaginary_part(c128 z) { return z.im; }

INLINE c128 from_parts(f64 re, f64 im) { const c128 z = {re, im}; return z; }

INLINE f32 real_partf(u64 z) { return f32_from_bits((u32)z); }

INLINE f32 imaginary_partf(u64 z) { return f32_from_bits((u32)(z >> 32)); }

INLINE u64 from_partsf(f32 re, f32 im) { return (u64)f32_bits(im) << 32 | f32_bits(re); }
