"""Convolution and pooling on the CPU.

`fusion` rewrites a graph's convolutions as the primitives of `fused`, and `drivers` makes their
kernels. A task takes a box of results, copies the patch of input behind it (`boxes`), and
multiplies that by packed `filters` with the method that `planning` chose: `direct` or `winograd`.
Most `depthwise` convolutions need none of that.
"""
