"""Matrix products, in the manner of BLIS.

Matmul, convolution and attention each have their own outer loops, around the same four parts:
`packing` copies operands into panels, `microkernel` multiplies panels in registers, `prefetch`
brings in what is needed next meanwhile, and `epilogue` does the fused work and stores the results.
"""
