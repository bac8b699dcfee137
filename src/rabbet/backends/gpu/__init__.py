"""What CUDA and OpenCL share: memory, launches, one schedule and one printer."""
