"""Former names of modules. A pickle names the module of each class and function in it, and those
that a release wrote must keep opening.
"""

import sys

_MOVED = {
    ("rabbet.array", "rabbet.arrays"): (
        "assignment core devices handle indexing named random stateful storage"
    ),
    ("rabbet.array", "rabbet.arrays.functions"): (
        "contraction creation datatypes elementwise info manipulation norms padding products "
        "reductions sorting"
    ),
    ("rabbet.transforms", "rabbet.transforms.autodiff"): "checkpoints custom gradients jacobians",
}


def keep_former_names() -> None:
    """`pickle` looks in `sys.modules` first, so `rabbet.array` stays free for NumPy's function."""
    sys.modules["rabbet.array"] = sys.modules["rabbet.arrays"]
    # Its one public function, from_dlpack, has moved.
    sys.modules["rabbet.array.interchange"] = sys.modules["rabbet.arrays.functions.creation"]
    for (before, now), names in _MOVED.items():
        for name in names.split():
            sys.modules[f"{before}.{name}"] = sys.modules[f"{now}.{name}"]
