"""The base of layers and models."""

import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from rabbet.arrays import asarray, random
from rabbet.arrays.convert import is_array
from rabbet.arrays.core import Array
from rabbet.arrays.devices import CPU, as_device
from rabbet.arrays.handle import peek, read, write
from rabbet.arrays.sparse.formats import SparseArray, issparse
from rabbet.arrays.stateful import attributes, note_change
from rabbet.base import dtypes
from rabbet.base.dtypes import DType, as_dtype
from rabbet.base.errors import DTypeError, RabbetError, ShapeError, StateError, TraceError
from rabbet.base.habits import advice
from rabbet.graph.builder import level, open_devices, thread
from rabbet.nn import derived, hooks, lazy, members
from rabbet.nn.dry_run import evaluate_shapes, may_be_shape
from rabbet.nn.parameter import Parameter, converted, converted_parts, store
from rabbet.transforms.autodiff.owners import Gradients, Owners


class StateDictError(RabbetError, RuntimeError, ValueError):
    """A state_dict whose keys or shapes are not the Module's."""


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Module(members.Holder):
    """A layer or model. Subclass it, set layers and Parameters as attributes, and write `forward`.

    >>> class Residual(nn.Module):
    ...     def __init__(self, width):
    ...         super().__init__()
    ...         self.fc = nn.Linear(width, width)
    ...     def forward(self, x):
    ...         return x + F.relu(self.fc(x))

    Any attribute may be set between calls of a jitted function. Assigning an array to a Parameter
    attribute writes into that Parameter; assign a Parameter to replace it. `forward` may keep
    arrays in other attributes, under any transform.
    """

    training: bool = True
    compute_dtype: DType | None = None  # what `autocast` was given
    _hooks: tuple[hooks.Hook, ...] = ()
    _derived: tuple[derived.Derived, ...] = ()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The computation. Call the Module itself to run it."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if open_devices and thread.trace is None and np.ndarray in map(type, args):
            # What the first layer made of NumPy input would be an array on the CPU.
            device = next((p.device for p in self.parameters() if not p.is_lazy), None)
            if device not in (None, CPU):
                args = tuple(
                    asarray(x, device=device) if type(x) is np.ndarray else x for x in args
                )
        if not self._hooks:
            return self.forward(*args, **kwargs)
        args, kwargs = hooks.run_before(self, args, kwargs)
        return hooks.run_after(self, args, kwargs, self.forward(*args, **kwargs))

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> hooks.RemovableHandle:
        """Call `hook(module, args)` before each `forward`. What it returns replaces `args`.

        With `with_kwargs` it is `hook(module, args, kwargs)`, and may return both. The result's
        `remove()` takes the hook off again.
        """
        return hooks.register(self, hooks.Hook(hook, True, bool(with_kwargs)), prepend)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> hooks.RemovableHandle:
        """Call `hook(module, args, output)` after each `forward`. What it returns replaces that.

        With `with_kwargs` it is `hook(module, args, kwargs, output)`. The result's `remove()`
        takes the hook off again.
        """
        return hooks.register(self, hooks.Hook(hook, False, bool(with_kwargs)), prepend)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if (weight := derived.find(self, name)) is not None:
                return weight.compute(self)
            if (ours := advice("model", name)) and not hasattr(type(self), name):
                raise AttributeError(
                    f"{type(self).__name__!r} object has no attribute {name!r}{ours}"
                )
            # This raises the first error again, which may be a property's own.
            return object.__getattribute__(self, name)

        def __setattr__(self, name, value):
            old = attributes(self).get(name)
            if old is None and derived.find(self, name):
                raise StateError(
                    f"{type(self).__name__}.{name} is computed from other parameters. Assign to "
                    "those, or first remove its norm or parametrization."
                )
            if isinstance(value, Parameter):
                if value is not old and type(old) is not Array:
                    self._refuse_new_parameter(name)
            elif isinstance(old, Parameter) and is_array(value):
                return store(old, converted(f"{type(self).__name__}.{name}", value, old))
            elif name in self._buffers and not isinstance(value, Array | SparseArray | None):
                value = asarray(value)
            return super().__setattr__(name, value)

    def _refuse_new_parameter(self, name: str) -> None:
        if thread.trace is not None and id(self) not in thread.trace.made:
            raise TraceError(
                f"{type(self).__name__}.{name} is given another Parameter inside "
                f"{thread.trace.kind}. Replace it outside, or assign an array to write into it."
            )

    def _register(self, name: str, value: Any) -> None:
        if not isinstance(name, str) or not name or "." in name:
            raise ShapeError(f"a member's name must be a string with no dot in it, not {name!r}")
        if hasattr(type(self), name):
            raise ShapeError(f"{name!r} is an attribute of {type(self).__name__} already")
        setattr(self, name, value)

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        """Add an array that is state but is not learnt. If `persistent`, `state_dict` has it."""
        plain = tensor is None or type(tensor) is Array or issparse(tensor)
        self._register(name, tensor if plain else asarray(tensor).copy())
        if name not in self._buffers:
            self._buffers += (name,)
        others = tuple(other for other in self._unsaved if other != name)
        self._unsaved = others if persistent else (*others, name)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Set the attribute `name` to a Parameter, or to None."""
        if param is not None and not isinstance(param, Parameter):
            raise DTypeError(f"{name} must be a Parameter or None, not {type(param).__name__}")
        self._register(name, param)

    def add_module(self, name: str, module: "Module | None") -> None:
        """Set the attribute `name` to a Module, or to None."""
        self._register(name, None if module is None else checked_module(module))

    def get_submodule(self, target: str) -> "Module":
        """The Module with a dotted name, such as "encoder.0"."""
        found = dict(self.named_modules(remove_duplicate=False))
        if target not in found:
            raise AttributeError(f"{type(self).__name__} has no submodule {target!r}")
        return found[target]

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        """The Modules directly in this one, each once, with their names."""
        return members.gathered(self, type(self)._own_modules, "", False, True)

    def _own_modules(self) -> Iterator[tuple[str, "Module"]]:
        return ((name, item) for name, item in members.members(self) if isinstance(item, Module))

    def children(self) -> Iterator["Module"]:
        """The Modules directly in this one."""
        return (child for _, child in self.named_children())

    def named_modules(
        self, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, "Module"]]:
        """This Module and all those below it, with their dotted names."""
        return members.modules(self, prefix, remove_duplicate, set())

    def modules(self) -> Iterator["Module"]:
        """This Module and all those below it."""
        return (module for _, module in self.named_modules())

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The live Parameters, frozen ones too. A tied one comes once, under its first name."""
        found = members.gathered(self, members.own_parameters, prefix, recurse, remove_duplicate)
        return members.Parameters(self, found)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """The live Parameters, each once."""
        return members.Parameters(self, (p for _, p in self.named_parameters(recurse=recurse)))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Array]]:
        """The live buffers, with their dotted names."""
        return members.gathered(self, members.own_buffers, prefix, recurse, remove_duplicate)

    def buffers(self, recurse: bool = True) -> Iterator[Array]:
        """The live buffers."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def _arrays(self) -> dict[str, Array]:
        return dict(members.gathered(self, members.own_arrays, "", True, True))

    def apply(self, fn: Callable[["Module"], Any]) -> Self:
        """Call `fn` on every Module, children first, as for initialising them."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Put this Module and those below it in training mode, or with False out of it."""
        if not isinstance(mode, bool):
            raise DTypeError(f"train takes True or False, not {mode!r}")
        if self.training != mode:
            self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Leave training mode: dropout stops, and batch norm uses its running statistics."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze all parameters with False, or thaw them with True."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def autocast(self, dtype: Any) -> Self:
        """Make every layer compute in `dtype`, while parameters keep theirs. None undoes it."""
        chosen = None if dtype is None else _floating("autocast", dtype)
        for module in self.modules():
            module.compute_dtype = chosen
        return self

    def _as_computed(self, *arrays: Any) -> list[Any]:
        """A layer's input and then its weights, in the dtype that it computes in.

        That is the dtype given to `autocast`, or else the first weight's. None stays None.
        """
        dtype = self.compute_dtype
        if dtype is None:
            dtype = next(weight for weight in arrays[1:] if weight is not None).dtype
        return [None if array is None else _cast(self, array, dtype) for array in arrays]

    def to(self, device: Any = None, dtype: Any = None) -> Self:
        """Move parameters and buffers to a device, and floating ones to a dtype, in place.

        A dtype may be given first too, as in `model.to(rb.float16)`.
        """
        if device is not None and (not isinstance(device, str) or device in dtypes.BY_NAME):
            device, dtype = dtype, device
        device = None if device is None else as_device(device)
        dtype = None if dtype is None else _floating("to", dtype)
        if thread.trace is not None:
            raise TraceError(f"Module.to is called inside {thread.trace.kind}. Call it outside.")
        moved = []
        for array in self._arrays().values():
            like = lazy.plan_of(array) or array
            new = dtype if dtype is not None and like.dtype in dtypes.FLOAT else like.dtype
            if isinstance(like, lazy.Deferred):
                lazy.set_plan(array, replace(like, dtype=new, device=device or like.device))
            elif new != array.dtype or device not in (None, array.device):
                moved.append((array, asarray(array, new, device=device)))
        for array, value in moved:
            write(array, read(value))
        note_change()
        return self

    def init(self, *inputs: Any, **keywords: Any) -> Self:
        """Create the parameters whose sizes were given as None, and no others.

        Each argument of `forward` is given as a shape, an `rb.Spec` or an example array. Only
        shapes are evaluated, so no statistics move and dropout draws nothing. A lone NumPy vector
        of integers, such as an HDF5 attribute, is a shape if the model takes it as one.
        """
        if len(inputs) == 1 and may_be_shape(inputs[0]):
            try:
                return self.init(tuple(inputs[0]), **keywords)
            except (TypeError, ValueError):  # it is an example, such as the ids of some tokens
                return self._init(inputs, keywords)
        return self._init(inputs, keywords)

    def _init(self, inputs: Any, keywords: dict[str, Any]) -> Self:
        missing = [
            (array, array._value) for array in self._arrays().values() if lazy.plan_of(array)
        ]
        stream = peek(random.shared._state)
        try:
            evaluate_shapes(self, inputs, keywords)
        except BaseException:
            with level(None):
                write(random.shared._state, stream)
            for array, absent in missing:
                array._value = absent
            raise
        return self

    def _require_values(self, arrays: Mapping[str, Any]) -> None:
        if missing := [name for name, array in arrays.items() if lazy.plan_of(array)]:
            raise StateError(
                f"{type(self).__name__} has no values yet for {_listed(missing)}, since sizes were "
                "given as None. Call model.init(input_shape) or load_state_dict first."
            )

    def state_dict(self) -> dict[str, Array]:
        """The live parameters and buffers, by name. `copy.deepcopy` gives a snapshot."""
        state = dict(members.gathered(self, members.own_state, "", True, False))
        self._require_values(state)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Copy values into the parameters and buffers: all of them, or none if one does not fit.

        They keep their dtype and device, and lazy ones take their sizes. Without `strict`, keys
        may be absent on either side; the result lists them as `missing_keys` and
        `unexpected_keys`. Of the names of a tied weight, one is enough.
        """
        if not isinstance(state_dict, Mapping):
            raise DTypeError(
                f"load_state_dict takes a mapping, not {type(state_dict).__name__}. For a file, "
                "pass rb.load(path)."
            )
        own = dict(members.gathered(self, members.own_state, "", True, False))
        given = {id(array) for name, array in own.items() if name in state_dict}
        keys = IncompatibleKeys(
            [
                name
                for name, array in own.items()
                # Older PyTorch files have no such count, and PyTorch loads them too.
                if id(array) not in given and not name.endswith("num_batches_tracked")
            ],
            [name for name in state_dict if name not in own],
        )
        faults = [
            f"{kind} keys: {_listed(names)}"
            for kind, names in zip(("missing", "unexpected"), keys)
            if strict and names
        ]
        values: dict[str, tuple[Array, Array]] = {}
        for name in filter(state_dict.__contains__, own):
            try:
                values |= converted_parts(name, state_dict[name], own[name])
            except (ShapeError, DTypeError) as error:
                faults.append(str(error) if name in str(error) else f"{name}: {error}")
        if faults:
            raise StateDictError(f"cannot load into {type(self).__name__}: {'; '.join(faults)}.")
        for target, value in values.values():
            store(target, value)
        return keys

    def extra_repr(self) -> str:
        """The settings that `repr` shows between the parentheses."""
        return ""

    def __repr__(self) -> str:
        lines = [f"({name}): {child!r}" for name, child in self._own_modules()]
        if not lines:
            return f"{type(self).__name__}({self.extra_repr()})"
        body = "\n".join(filter(None, [self.extra_repr(), *lines]))
        return f"{type(self).__name__}(\n{textwrap.indent(body, '  ')}\n)"

    def _rabbet_parameters(self) -> dict[str, Parameter]:
        """What `grad` differentiates."""
        found = {name: p for name, p in self.named_parameters() if p.requires_grad}
        self._require_values(found)
        return found

    def _rabbet_gradients(self, gradients: Mapping[str, Array]) -> Gradients:
        owners = Owners(self._rabbet_parameters())
        return Gradients._tree_unflatten(gradients, gradients.values(), owners)

    def _tree_flatten(self) -> tuple[Any, list[Array], members.Skeleton]:
        arrays = self._arrays()
        leaves = list(arrays.values())
        return arrays, leaves, members.Skeleton(self, leaves)

    @staticmethod
    def _tree_unflatten(keys: Any, children: list[Any], skeleton: members.Skeleton) -> Any:
        return skeleton.around(children)


def checked_module(module: Any) -> Module:
    if not isinstance(module, Module):
        hint = f" Did you mean {module.__name__}()?" if isinstance(module, type) else ""
        raise DTypeError(f"a Module is needed here, not {module!r}.{hint}")
    return module


def _floating(name: str, dtype: Any) -> DType:
    chosen = as_dtype(dtype)
    if chosen not in dtypes.FLOAT:
        raise DTypeError(f"Module.{name} takes a floating dtype, not {chosen}")
    return chosen


def _cast(layer: Module, data: Any, dtype: DType) -> Array:
    array = data if isinstance(data, Array) else asarray(data)
    if array.dtype in dtypes.COMPLEX and dtype not in dtypes.COMPLEX:
        raise DTypeError(f"{type(layer).__name__} computes in {dtype}, not in {array.dtype}")
    return array if array.dtype == dtype else array.astype(dtype)


def _listed(names: list[str]) -> str:
    shown = ", ".join(map(repr, names[:8]))
    return shown if len(names) <= 8 else f"{shown} and {len(names) - 8} more"
