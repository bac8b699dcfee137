"""Array, tracing, indexing, and the functions of the Array API standard."""

__all__: list[str] = []
