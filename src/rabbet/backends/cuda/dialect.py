"""CUDA C++'s meaning for the printer's words. It needs no header."""

PRELUDE = """\
typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32;
typedef unsigned long long u64; typedef float f32; typedef double f64;
#define rb_kernel(threads) extern "C" __global__ void __launch_bounds__(threads)
#define rb_global
#define rb_shared __shared__
#define rb_in_shared
#define rb_aligned __align__(16)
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
"""
