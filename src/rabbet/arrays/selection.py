"""NumPy's indexing: from a key to a window, index arrays, and the order of the result's axes."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rabbet.arrays.convert import as_value, concrete, is_array, is_named
from rabbet.arrays.handle import Handle
from rabbet.base import dtypes
from rabbet.base.arguments import MOST_AXES, as_int, as_size
from rabbet.base.errors import BoundsError, ShapeError, SliceError
from rabbet.base.sizes import Dim, Shape, at_most, ceil_div, greatest, least, steps_in
from rabbet.graph.builder import thread
from rabbet.graph.values import Const, Value, Var
from rabbet.primitives import shapes
from rabbet.primitives.agreement import conformed
from rabbet.primitives.indexing import check_index, gather, out_of_range
from rabbet.primitives.pointwise import cast

_MASK_REMEDY = (
    "Keep the shape with rb.where(mask, x, 0), as in `rb.where(mask, x, 0).sum() / mask.sum()`, "
    "or assign one value, as in `x[mask] = 0`."
)


@dataclass(frozen=True)
class Selection:
    """What a key picks: a window of the array, and within that the elements at `indices`."""

    source: Shape  # the array's shape, after a new axis of size 1 for a key with True or False
    starts: Shape
    steps: tuple[int, ...]
    counts: Shape
    axes: tuple[int, ...]
    indices: tuple[Value, ...]  # checked, and of one shape
    order: tuple[int, ...]  # takes what is picked to the result's order of axes
    shape: Shape  # of the result
    is_slice: bool  # whether NumPy would give a view

    @property
    def is_whole(self) -> bool:
        return self.counts == self.source and all(step == 1 for step in self.steps)

    def window(self, x: Value) -> Value:
        x = shapes.reshaped(x, self.source)
        if self.is_whole:
            return x
        return shapes.slice_(x, starts=self.starts, steps=self.steps, shape=self.counts)

    def read(self, x: Value) -> Value:
        picked = self.window(x)
        if self.axes:
            picked = shapes.permuted(gather(picked, *self.indices, axes=self.axes), self.order)
        return shapes.reshaped(picked, self.shape)

    def arranged(self, update: Value) -> Value:
        """An update of the result's shape, in the shape that the window or the scatter takes."""
        if not self.axes:
            return shapes.reshaped(update, self.counts)
        rest = (count for axis, count in enumerate(self.counts) if axis not in self.axes)
        picked = (*self.indices[0].shape, *rest)
        update = shapes.reshaped(update, tuple(picked[axis] for axis in self.order))
        return shapes.permuted(update, shapes.inverse_order(self.order))


def entries_of(key: Any) -> list[Any]:
    """A key's parts, each None, `...`, a slice, a size, or a value of integers or bools."""
    return [_entry(part) for part in (key if isinstance(key, tuple) else (key,))]


def _entry(part: Any) -> Any:
    if part is None or part is ... or type(part) is int or isinstance(part, slice):
        return part
    if is_named(part):
        return as_size(part, "an index")
    if isinstance(part, np.integer):
        return int(part)
    if is_array(part) or isinstance(part, bool | list | tuple | range | Value):
        value = as_value(part)
        if isinstance(part, list | tuple | range) and 0 in value.shape:
            return shapes.full(value.shape, 0, dtypes.int64)
        if value.dtype not in dtypes.INTEGER | dtypes.BOOL:
            raise BoundsError(f"an array of indices holds integers or bools, not {value.dtype}")
        return value
    if hasattr(part, "__array__"):
        return _entry(np.asarray(part))
    try:
        return int(operator.index(part))
    except TypeError:
        raise BoundsError(
            "an index is an integer, a slice, `...`, None, or an array of integers or bools, "
            f"not {type(part).__name__} {part!r}"
        ) from None


def is_mask(entry: Any) -> bool:
    return isinstance(entry, Value) and entry.dtype == dtypes.bool_


def axes_taken(entry: Any) -> int:
    return 0 if entry is None or entry is ... else entry.ndim if is_mask(entry) else 1


def spare_axes(entries: list[Any], shape: Shape) -> int:
    """How many axes `...`, or the end of the key, stands for."""
    used = sum(map(axes_taken, entries))
    if used > len(shape):
        raise BoundsError(f"too many indices for an array of shape {shape}: {used} were given")
    if sum(entry is ... for entry in entries) > 1:
        raise BoundsError("an index can have only one `...`")
    return len(shape) - used


def check_mask(mask: Value, shape: Shape, axis: int) -> None:
    covered = shape[axis : axis + mask.ndim]
    if any(size not in (0, wanted) for size, wanted in zip(mask.shape, covered)):
        raise BoundsError(
            f"a mask of shape {mask.shape} does not fit at axis {axis} of an array of shape {shape}"
        )


def select(shape: Shape, entries: list[Any]) -> Selection:
    """What the parts of a key pick from an array of this shape."""
    spare = spare_axes(entries, shape)
    if not any(entry is ... for entry in entries):
        entries = [*entries, ...]
    arrays = [entry for entry in entries if isinstance(entry, Value)]
    # True and False index an axis of size 1 that the array lacks.
    lead = int(any(is_mask(entry) and not entry.ndim for entry in arrays))
    source = (1,) * lead + shape
    starts: list[Dim] = [0] * len(source)
    steps, counts = [1] * len(source), list(source)
    picks: dict[int, Value] = {}  # by axis; these broadcast together
    runs: dict[int, Value] = {}  # by axis; slices that may leave a named size, and so are checked
    layout: list[Any] = []  # the result's axes: an axis of the source, None, or "picks"
    places: list[int] = []
    unchecked: list[int] = []  # the axes that arrays of integers pick along
    axis = lead
    for place, entry in enumerate(entries):
        if entry is None or entry is ...:
            layout += [None] if entry is None else range(axis, axis + spare)
            axis += 0 if entry is None else spare
            continue
        if isinstance(entry, slice):
            start, step, count, safe = _resolved(entry, source[axis])
            if safe:
                starts[axis], steps[axis], counts[axis] = start, step, count
            else:
                _stay_within(source[axis], start, step, count, axis - lead)
                runs[axis] = checked(counting(start, count, step), source[axis], axis - lead, False)
            layout.append(axis)
        else:
            layout += [] if places else ["picks"]
            places.append(place)
            if is_mask(entry):
                check_mask(entry, shape, axis - lead)
                picks |= _nonzero(entry, axis, picks)
            elif isinstance(entry, Value):
                picks[axis] = entry
                unchecked.append(axis)
            elif (position := _position(entry, source[axis], axis - lead)) is None:
                picks[axis] = checked(as_value(entry), source[axis], axis - lead)
            elif arrays:
                picks[axis] = as_value(position)
            else:
                starts[axis], counts[axis] = position, 1
        axis += axes_taken(entry)
    # As in NumPy, indices that broadcast to nothing are not checked, though a single one is.
    nothing = any(0 in index.shape for index in picks.values())
    for axis in unchecked:
        if nothing and picks[axis].ndim:
            picks[axis] = shapes.full(picks[axis].shape, 0, dtypes.int64)
        else:
            picks[axis] = checked(picks[axis], source[axis], axis - lead)
    if places and places[-1] - places[0] >= len(places):
        # Index arrays that something separates put their axes first.
        layout.insert(0, layout.pop(layout.index("picks")))
    block, axes, indices = _meshed(picks, runs)
    rest = [axis for axis in range(len(source)) if axis not in axes]
    where = {axis: place for place, axis in enumerate([*runs, *rest], len(block))}
    order: list[int] = []
    result: list[Dim] = []
    for item in layout:
        if item == "picks":
            order += range(len(block))
            result += block
        elif item is None:
            result.append(1)
        else:
            order.append(where.pop(item))
            result.append(runs[item].shape[0] if item in runs else counts[item])
    if len(result) > MOST_AXES:
        raise BoundsError(f"the index gives {len(result)} axes, and the most is {MOST_AXES}")
    return Selection(
        source,
        tuple(starts),
        tuple(steps),
        tuple(counts),
        axes,
        indices,
        (*order, *where.values()),
        tuple(result),
        is_slice=not block,
    )


def counting(start: Any, count: Dim, step: int = 1) -> Value:
    """`count` int64 numbers. Those from 0 by 1 stay a bare iota, which the passes recognise."""
    numbers = shapes.iota(size=count)
    numbers = numbers if step == 1 else numbers * step
    return numbers if start == 0 else numbers + as_value(start)


def _meshed(
    picks: dict[int, Value], runs: dict[int, Value]
) -> tuple[Shape, tuple[int, ...], tuple[Value, ...]]:
    """The picks' common shape, and all the indices in that shape with an axis for each run."""
    try:
        block = shapes.common_shape("indexing", *[index.shape for index in picks.values()])
    except ShapeError as error:
        raise BoundsError(str(error)) from None
    whole = (*block, *[run.shape[0] for run in runs.values()])
    indices = {a: shapes.reshaped(x, x.shape + (1,) * len(runs)) for a, x in picks.items()}
    for place, (axis, run) in enumerate(runs.items(), 1):
        indices[axis] = shapes.reshaped(run, run.shape + (1,) * (len(runs) - place))
    axes = tuple(sorted(indices))
    return block, axes, tuple(shapes.broadcast_to(indices[axis], whole) for axis in axes)


def _nonzero(mask: Value, axis: int, picks: dict[int, Value]) -> dict[int, Value]:
    data = concrete(mask, "the shape that a boolean mask picks depends on its values", _MASK_REMEDY)
    if mask.ndim:
        return {place: Const(index) for place, index in enumerate(np.nonzero(data), axis)}
    chosen = bool(data) and not (0 in picks and picks[0].shape == (0,))
    return {0: Const(np.zeros(int(chosen), np.int64))}


def _message(axis: int) -> str:
    return f"index {{index}} is out of range for axis {axis} of size {{size}}"


def _position(index: Dim, size: Dim, axis: int) -> "Dim | None":
    """An index from the axis's start, or None if only the running program can check it."""
    position = index + size if at_most(index, -1) else index
    if at_most(0, position) and at_most(position + 1, size):
        return position
    if isinstance(index, int) and isinstance(size, int):
        raise out_of_range(index, size, _message(axis))
    return None


def checked(index: Value, size: Dim, axis: int, wrap: bool = True) -> Value:
    """Indices as int64 from 0 to `size` - 1, with a run-time check only where one is needed."""
    if isinstance(index, Var) and (known := _surely_inside(index, size)) is not None:
        return known
    if isinstance(index, Const) and isinstance(size, int) and thread.trace is not None:
        data = check_index.reference(concrete(index), size, wrap, _message(axis))
        if data.size > 1 and np.array_equal(data.ravel(), np.arange(data.size)):
            return shapes.reshaped(shapes.iota(size=data.size), data.shape)
        return Const(data)
    return check_index(index, size=size, wrap=wrap, message=_message(axis))


def _surely_inside(index: Var, size: Dim) -> Value | None:
    """The index made afresh, if it is a reshaped constant or `arange` that fits the axis."""
    origin: Value | None = index
    while isinstance(origin, Var):
        node = origin.node
        if node is None:
            # What a loop's body captures may be written to later in the body, unless it is a Var.
            captures = origin.trace.captures.values() if origin.trace else ()
            thing = next((thing for thing, var in captures if var is origin), None)
            origin = None if isinstance(thing, Handle) else thing
        elif node.primitive is shapes.iota and at_most(node.params["size"], size):
            return shapes.reshaped(shapes.iota(**node.params), index.shape)
        elif node.primitive is shapes.constant and isinstance(size, int):
            data = node.params["value"].data.reshape(index.shape)
            inside = data.size == 0 or (int(data.min()) >= 0 and int(data.max()) < size)
            return checked(Const(data), size, 0) if inside else None
        elif node.primitive in (shapes.reshape, shapes.identity) or (
            node.primitive is cast
            and node.inputs[0].dtype == dtypes.int64
            and origin.dtype in dtypes.INTEGER
            and at_most(size, int(np.iinfo(origin.dtype).max))
        ):
            origin = node.inputs[0]
        else:
            break
    return None


def _slice_bound(bound: Any, name: str) -> Any:
    if bound is None or type(bound) is int:
        return bound
    if is_named(bound):
        return as_size(bound, name)
    if isinstance(bound, Handle):
        remedy = "For a window of a fixed length, index with `start + rb.arange(length)`."
        concrete(bound, f"the result's shape depends on {name}", remedy)
    return as_int(bound, name)


def _resolved(entry: slice, size: Dim) -> tuple[Dim, int, Dim, bool]:
    """A slice's start, step and count, and whether it is sure to lie within the axis."""
    start = _slice_bound(entry.start, "a slice's start")
    stop = _slice_bound(entry.stop, "a slice's stop")
    step = 1 if entry.step is None else as_int(entry.step, "a slice's step")
    if step == 0:
        raise ShapeError("a slice's step must not be 0")
    if isinstance(size, int) and not is_named(start) and not is_named(stop):
        run = range(size)[start:stop:step]
        return run.start if run else 0, step if len(run) > 1 else 1, len(run), True
    start, stop = (_signed(bound, size) for bound in (start, stop))
    if step > 0:
        first, count, safe = _named_run(start, stop, step, size)
        return first, step, count, safe
    # The same slice of the reversed axis.
    start, stop = (None if bound is None else -1 - bound for bound in (start, stop))
    first, count, safe = _named_run(start, stop, -step, size)
    return size - 1 - first, step, count, safe


def _stay_within(size: Dim, start: Dim, step: int, count: Dim, axis: int) -> None:
    """Have a call refused at which a slice would be shorter than `count` with fixed sizes."""
    if step > 0:
        fits = least(count, ceil_div(greatest(size - greatest(start, 0), 0), step))
        message = f"a slice of {count} from {start} does not fit axis {axis}, which has size {size}"
        conformed(shapes.full((fits,), False, dtypes.bool_), (count,), lambda: message, SliceError)


def _signed(bound: Any, size: Dim) -> Any:
    """A bound whose sign is known, since a negative one counts from the end."""
    if bound is None or at_most(0, bound) or at_most(bound, -1):
        return bound
    if bound - size in (-1, -2):
        return bound - size
    message = f"the slice bound {bound} is {{index}}, but the program was compiled for one of "
    if at_most(bound, 0):
        message += "the other sign"
        check_index(as_value(-1 - bound), size=2**62, wrap=False, message=message)
        return -1 - greatest(-1 - bound, 0)
    check_index(as_value(bound), size=2**62, wrap=False, message=message + "0 or more")
    return bound


def _named_run(start: Any, stop: Any, step: int, size: Dim) -> tuple[Dim, Dim, bool]:
    """Integer bounds are clamped as in Python. A named bound must lie within the axis.

    Clamping it would give `table[:n]` the size min(n, rows), which matches no other size.
    """

    def offset(bound: Any, default: Dim) -> Dim:
        if bound is None:
            return default
        if isinstance(bound, int):
            return least(bound, size) if bound >= 0 else size - least(-bound, size)
        return size + bound if at_most(bound, -1) else bound

    first, last = offset(start, 0), offset(stop, size)
    if isinstance(start, int) and isinstance(stop, int) and start >= 0 > stop:
        # In this form x[1:-1] has the size of x[2:] and of x[:-2].
        span = size - least(start - stop, size)
    elif isinstance(start, int) and isinstance(stop, int) and (start < 0) == (stop < 0):
        # In this form x[1:2] is seen to have at most one row, and so broadcasts.
        span = least(max(stop - start, 0), last if start < 0 else size - first)
    else:
        span = last - first if at_most(first, last) else greatest(last - first, 0)
    safe = (not is_named(start) or at_most(0, first)) and (
        not is_named(stop) or at_most(last, size)
    )
    return first, steps_in(span, step), safe
