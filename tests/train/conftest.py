from support.devices import device

__all__ = ["device"]
