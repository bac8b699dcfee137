from support.devices import opencl

__all__ = ["opencl"]
