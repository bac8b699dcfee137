"""A PyTorch model as a tree of Rabbet Modules, with the same names.

Each holds its own parameters and buffers, and a template: a copy of the PyTorch module, whose
tensors are placeholders with no memory. `forward` translates the template's.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental import _config as fx_config
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.sparse.formats import SparseArray
from rabbet.arrays.stateful import holds_arrays, seen_attributes
from rabbet.base.errors import TraceError
from rabbet.graph.builder import thread, warn
from rabbet.interop.pytorch import sparse
from rabbet.interop.pytorch.aliases import Alias
from rabbet.interop.pytorch.errors import Unsupported, place_of
from rabbet.interop.pytorch.higher_order import running
from rabbet.interop.pytorch.tensors import TORCH_DTYPES, to_numpy
from rabbet.jit.function import positional_names
from rabbet.jit.locks import ForkSafeLock
from rabbet.nn import hooks
from rabbet.nn.module import Module
from rabbet.transforms import stop_gradient

_running = ForkSafeLock()  # Templates are shared by threads, and so are PyTorch's flags.


class Template:
    """It keeps PyTorch's module out of the sight of `jit`, which watches a Module's attributes."""

    __slots__ = ("module",)

    def __init__(self, module: Any) -> None:
        self.module = module


class Converted(Module):
    """What `nn.from_torch` gives, and each Module below that."""

    def __init__(self, template: Any) -> None:
        self._template = Template(template)
        self.training = template.training

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "training":
            self._template.module.training = value

    def __getitem__(self, key: int | str) -> Module:
        """As in a Sequential, a ModuleList or a ModuleDict."""
        names = list(self._template.module._modules)
        return getattr(self, names[key] if isinstance(key, int) else key)

    def extra_repr(self) -> str:
        return f"{type(self._template.module).__name__}({self._template.module.extra_repr()})"

    def _rabbet_arguments(self) -> list[str]:
        return positional_names(self._template.module.forward)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _running.lock, contextlib.ExitStack() as stack:
            run = _Run(stack, _has_named_sizes((args, kwargs)))
            try:
                run.bind(self)
                return run.call(self, args, kwargs)
            except Unsupported as error:
                raise TraceError(
                    f"from_torch cannot convert {error}, at {place_of(error)}"
                ) from error


class _Run:
    """One call of a template, with each placeholder standing for an array."""

    def __init__(self, stack: contextlib.ExitStack, named: bool) -> None:
        self._shape_env = ShapeEnv(specialize_zero_one=False) if named else None
        self._translation, self._stack = sparse.SparseTranslation(self._shape_env), stack
        if named:
            stack.enter_context(fx_config.patch(backed_size_oblivious=True))
        self._aliases: dict[int, tuple[Array, Tensor]] = {}
        self._bound: dict[int, Converted] = {}

    def bind(self, module: Converted) -> None:
        template = module._template.module
        self._bound[id(module)] = module
        for held in (template._parameters, template._buffers):
            for name, placeholder in held.items():
                if (array := getattr(module, name, None)) is not None:
                    fake = self._fake(array, held is template._parameters)
                    if not self._translation.may_stand_for(placeholder, fake):
                        setattr(template, name, placeholder_for(fake, held is template._parameters))
                    self._translation.stand_for(held[name], fake)
                elif placeholder is not None:
                    setattr(template, name, None)
        # No fake tensor stays in the template, and what earlier calls have kept is put there.
        self._stack.callback(_forget_fakes, template, _held(template))
        for name, value in seen_attributes(module).items():
            if (
                holds_arrays(value) or isinstance(value, SparseArray)
            ) and name not in template._buffers:
                vars(template)[name] = self._tensors(value)
        for name, child in template._modules.items():
            ours: Any = getattr(module, name, None)
            same = isinstance(ours, Converted) and ours._template.module is child
            if same and ours.compute_dtype == module.compute_dtype:
                if id(ours) not in self._bound:
                    self.bind(ours)
                    self._relay_hooks(ours)
            elif child is not None:
                self._divert(template, name, ours)

    def _relay_hooks(self, module: Converted) -> None:
        """Its parent calls a child's template, which must therefore run the child's hooks."""
        if not module._hooks:
            return

        def before(_: object, *given: Any) -> Any:
            return self._on_arrays(hooks.run_before, module, *given)

        def after(_: object, args: Any, kwargs: Any, output: Any) -> Any:
            return self._on_arrays(hooks.run_after, module, args, kwargs, output)

        template = module._template.module
        self._stack.enter_context(template.register_forward_pre_hook(before, with_kwargs=True))
        self._stack.enter_context(template.register_forward_hook(after, with_kwargs=True))

    def _on_arrays(self, function: Callable[..., Any], module: Converted, *given: Any) -> Any:
        """Call a function with arrays for tensors. Those that it leaves alone stay the same."""
        lent: dict[int, tuple[Array, object, Tensor]] = {}

        def array(tensor: Tensor) -> Array:
            x = self._translation.alias(tensor).read().copy()
            lent[id(x)] = x, x._value, tensor
            return x

        def tensor(x: Array) -> Tensor:
            _, value, source = lent.get(id(x), (None, None, None))
            return source if x._value is value else self._fake(x.copy(), True)

        with torch.utils._python_dispatch._disable_current_modes():
            result = function(module, *pytree.tree_map_only(Tensor, array, given))
            return pytree.tree_map_only(Array, tensor, result)

    def _keep(self, module: Converted, before: dict[str, Any]) -> None:
        """The tensors that `forward` has assigned to attributes become the Module's arrays."""
        template = module._template.module
        for name, value in _held(template).items():
            if value is (old := before.get(name, getattr(type(template), name, None))):
                continue
            if _has_fakes(value):
                getattr(module, name, None)  # `forward` may have read it, so jit must guard it
                setattr(module, name, self._arrays(value))
            elif thread.trace is not None and isinstance(value, int | float) and value != old:
                warn(
                    f"{type(template).__name__}.{name} is changed by `forward` inside "
                    f"{thread.trace.kind}, whose Python code runs only while it is traced. If the "
                    "model depends on it, make it a buffer."
                )

    def _divert(self, template: Any, name: str, ours: Module) -> None:
        """Have the template call a Module that the user has put in one of its children's place."""
        self._stack.callback(template._modules.__setitem__, name, template._modules[name])
        template._modules[name] = bridge = torch.nn.Module()

        def forward(*args: Any, **kwargs: Any) -> Any:
            with torch.utils._python_dispatch._disable_current_modes():
                args, kwargs = self._arrays((args, kwargs))
                result = ours(*args, **kwargs)
                if not torch.is_grad_enabled():
                    result = pytree.tree_map_only(Array, stop_gradient, result)
                return self._tensors(result)

        bridge.forward = forward

    def _fake(self, array: Any, differentiable: bool) -> Tensor:
        """One array is one tensor, however often it is passed or tied."""
        if id(array) not in self._aliases:
            alias = Alias(array.copy(), differentiable and array.dtype.kind not in "biu")
            self._aliases[id(array)] = array, self._translation.tensor(alias)
        return self._aliases[id(array)][1]

    def _tensors(self, tree: Any) -> Any:
        def tensor(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and not _is_fake(leaf):
                leaf = sparse.from_tensor(leaf) if sparse.is_sparse(leaf) else to_numpy(leaf)
            if isinstance(leaf, np.ndarray):
                leaf = rb.asarray(leaf)
            return self._fake(leaf, True) if isinstance(leaf, Array | SparseArray) else leaf

        return pytree.tree_map(tensor, tree)

    def _arrays(self, thing: Any) -> Any:
        """A dict of any class, such as an output of `transformers`, becomes `Outputs`."""
        if isinstance(thing, Tensor):
            return self._translation.alias(thing).read()
        if isinstance(thing, dict):
            items = {key: self._arrays(item) for key, item in thing.items()}
            return items if type(thing) is dict else Outputs(items)
        if type(thing) in (tuple, list):
            return type(thing)(map(self._arrays, thing))
        return pytree.tree_map_only(Tensor, self._arrays, thing)

    def call(self, module: Converted, args: Any, kwargs: Any) -> Any:
        args, kwargs = self._tensors((args, kwargs))
        before = [(each, _held(each._template.module)) for each in self._bound.values()]
        dtype = TORCH_DTYPES.get(module.compute_dtype)  # type: ignore[arg-type]
        with (
            _as_when_compiling(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", dtype, dtype is not None, cache_enabled=False),
            running(self._translation),
        ):
            result = module._template.module(*args, **kwargs)
        if self._shape_env is not None:
            self._translation.symbols.require_guards(self._shape_env)
        for array, fake in self._aliases.values():
            if fake._rabbet.root.writes:
                array[...] = fake._rabbet.read()
        for each, held in before:
            self._keep(each, held)
        return self._arrays(result)


class Outputs(dict[Any, Any]):
    """Read by key, by attribute or by position."""

    def __getitem__(self, key: Any) -> Any:
        by_position = isinstance(key, int | slice) and key not in self.keys()
        return tuple(self.values())[key] if by_position else super().__getitem__(key)

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the output has no {name!r}, only {', '.join(map(str, self))}")
        return self[name]

    def _tree_flatten(self) -> tuple[Any, Any, None]:
        return self.keys(), self.values(), None

    @staticmethod
    def _tree_unflatten(keys: Any, children: Any, _: None) -> "Outputs":
        return Outputs(zip(keys, children))


def _held(template: Any) -> dict[str, Any]:
    return {**vars(template), **template._buffers}


def _is_fake(thing: Any) -> bool:
    return isinstance(thing, Tensor) and hasattr(thing, "_rabbet")


def _forget_fakes(template: Any, before: dict[str, Any]) -> None:
    for place in (template._buffers, vars(template)):
        for name in [k for k, x in place.items() if x is not before.get(k) and _has_fakes(x)]:
            if name in before:
                place[name] = before[name]
            else:
                del place[name]


def _has_fakes(tree: Any) -> bool:
    return any(map(_is_fake, pytree.tree_leaves(tree)))


def _has_named_sizes(tree: Any) -> bool:
    arrays = [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Array)]
    return any(type(size) is not int for array in arrays for size in array.shape)


@contextlib.contextmanager
def _as_when_compiling() -> Iterator[None]:
    """Libraries ask this before a shortcut that looks at data, or that has no gradient."""
    before = torch.compiler._is_compiling_flag, torch.backends.mha.get_fastpath_enabled()
    torch.compiler._is_compiling_flag = True
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before[0]
        torch.backends.mha.set_fastpath_enabled(before[1])


def placeholder_for(like: Tensor, is_parameter: bool) -> Tensor:
    with torch.inference_mode(False):
        if sparse.is_sparse(like):
            tensor = sparse.without_values(like.shape, like.dtype, like.layout, "cpu")
        else:
            tensor = torch.zeros((), dtype=like.dtype, device="cpu").expand(like.shape)
        tensor = torch.nn.Parameter(tensor, like.requires_grad) if is_parameter else tensor
    tensor._is_placeholder = True
    return tensor
