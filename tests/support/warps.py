"""A model in OpenCL C of what CUDA's warps do, so that kernels for them run without a GPU."""

_MODEL = """
#define rb_exchange(type, result, x, distance) \\
  rb_barrier(); ((__local type *)rb_registers)[rb_thread] = x; rb_barrier(); \\
  type result = ((__local type *)rb_registers)[rb_thread ^ distance]
f32 rb_element(__local char *matrix, int index, int bfloat) {
  u16 bits = ((__local u16 *)matrix)[index];
  return bfloat ? as_float((u32)bits << 16) : rb_widen(bits);
}
/* The sums lie in the threads as the PTX manual has them for mma.m16n8k16. */
void rb_warp_product(f32 *sums, __local char *a, __local char *b,
                     int count, int bfloat, int dense, int a_pitch, int b_pitch) {
  int lane = rb_thread % 32;
  for (int n = 0; n < count; n++) {
    int row = lane / 4 + n / (count / 2) * 8;
    int column = n % (count / 2) / 2 * 8 + lane % 4 * 2 + n % 2;
    for (int term = 0; term < 16; term++)
      sums[n] += rb_element(a, row * a_pitch + term, bfloat)
          * rb_element(b, dense ? column * b_pitch + term : term * b_pitch + column, bfloat);
  }
}
"""


def with_warps(source):
    """The printer's text, with what it needs after OpenCL's prelude."""
    return _MODEL + source.replace(" threads */", " threads */ __local u64 rb_registers[1024];")


def pretend_warps(runtime):
    """Have an OpenCL device shape its kernels as an NVIDIA GPU does."""
    load = runtime.load
    runtime.traits = runtime.traits._replace(warp=32, tensor_cores=True)
    runtime.load = lambda source, *rest: load(with_warps(source), *rest)
