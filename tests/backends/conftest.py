from support.devices import cuda, device, opencl, stand_in

__all__ = ["cuda", "device", "opencl", "stand_in"]
