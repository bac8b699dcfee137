"""OpenCL C's meaning for the printer's words."""

PRELUDE = """\
#pragma OPENCL FP_CONTRACT OFF
typedef char i8; typedef short i16; typedef int i32; typedef long i64;
typedef uchar u8; typedef ushort u16; typedef uint u32; typedef ulong u64;
typedef float f32;
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double f64;
#endif
#define rb_kernel(threads) __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void
#define rb_global __global
#define rb_shared __local
#define rb_in_shared __local
#define rb_aligned(bytes) __attribute__((aligned(bytes)))
#define rb_thread ((i64)get_local_id(0))
#define rb_block ((i64)get_group_id(0))
#define rb_barrier() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define rb_wide(digits) digits##UL
#define rb_f32_of_bits as_float
#define rb_f64_of_bits as_double
#define rb_bits_of_f32 as_uint
#define rb_bits_of_f64 as_ulong
#define rb_function
f32 rb_widen(u16 bits) { return vload_half(0, (const __private half *)&bits); }
u16 rb_narrow(f32 x) { u16 bits; vstore_half_rte(x, 0, (__private half *)&bits); return bits; }
"""
