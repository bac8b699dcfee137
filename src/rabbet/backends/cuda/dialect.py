"""CUDA C++'s meaning for the printer's words. It needs no header."""

PRELUDE = """\
typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32;
typedef unsigned long long u64; typedef float f32; typedef double f64;
#define rb_kernel(threads) extern "C" __global__ void __launch_bounds__(threads)
#define rb_global
#define rb_shared __shared__
#define rb_in_shared
#define rb_aligned(bytes) __align__(bytes)
#define rb_thread ((i64)threadIdx.x)
#define rb_block ((i64)blockIdx.x)
#define rb_barrier() __syncthreads()
#define rb_wide(digits) digits##ULL
#define rb_f32_of_bits __uint_as_float
#define rb_f64_of_bits(bits) __longlong_as_double((i64)(bits))
#define rb_bits_of_f32 __float_as_uint
#define rb_bits_of_f64(x) ((u64)__double_as_longlong(x))
#define rb_function static __device__ __forceinline__
rb_function f32 rb_widen(u16 bits) {
  f32 x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x;
}
rb_function u16 rb_narrow(f32 x) {
  u16 bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits;
}
#define rb_exchange(type, result, x, distance) type result = __shfl_xor_sync(~0u, x, distance)
template <bool transposed> rb_function void rb_fragments(u32 (&x)[4], const char *row) {
  u32 at = (u32)__cvta_generic_to_shared(row);
#define rb_ldmatrix(how) asm volatile( \\
    "ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \\
    : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(at) : "memory")
  if (transposed) rb_ldmatrix(".trans"); else rb_ldmatrix("");
}
template <bool bfloat> rb_function void rb_mma(f32 *up, f32 *down, u32 (&a)[4], u32 b0, u32 b1) {
#define rb_mma_of(type) asm volatile( \\
    "mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32" \\
    " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \\
    : "+f"(up[0]), "+f"(up[1]), "+f"(down[0]), "+f"(down[1]) \\
    : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if (bfloat) rb_mma_of("bf16"); else rb_mma_of("f16");
}
template <int count, bool bfloat, bool dense, int a_pitch, int b_pitch>
rb_function void rb_products(f32 *sums, const char *a, const char *b) {
  int lane = threadIdx.x % 32, half = lane / 16 * 8;
  u32 left[4], right[4];
  rb_fragments<false>(left, a + 2 * (lane % 16 * a_pitch + half));
  b += 2 * (dense ? (half + lane % 8) * b_pitch + lane / 8 % 2 * 8 : lane % 16 * b_pitch + half);
#pragma unroll
  for (int n = 0; n < count / 2; n += 4) {
    rb_fragments<!dense>(right, b + 8 * n * (dense ? b_pitch : 1));
    rb_mma<bfloat>(sums + n, sums + count / 2 + n, left, right[0], right[1]);
    rb_mma<bfloat>(sums + n + 2, sums + count / 2 + n + 2, left, right[2], right[3]);
  }
}
#define rb_warp_product(sums, a, b, ...) rb_products<__VA_ARGS__>(sums, a, b)
"""
