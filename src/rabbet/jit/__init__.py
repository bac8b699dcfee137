"""Signatures, the call path and the disk cache."""

__all__: list[str] = []
