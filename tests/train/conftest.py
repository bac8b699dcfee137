from support.devices import device  # noqa: F401
