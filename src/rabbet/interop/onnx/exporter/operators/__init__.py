"""What each primitive becomes, by family. Importing a family enters it in `table.RULES`."""

from rabbet.interop.onnx.exporter.operators import (  # noqa: F401
    arithmetic,
    control,
    functions,
    images,
    indexing,
    reductions,
    sparse,
    special,
    views,
)
