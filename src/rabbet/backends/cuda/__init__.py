"""NVIDIA devices: the driver, NVRTC, cuBLAS and cuDNN, all from NVIDIA's wheels."""
