from support.devices import device, opencl, stand_in

__all__ = ["device", "opencl", "stand_in"]
