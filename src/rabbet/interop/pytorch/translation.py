"""Running PyTorch code so that each operator's work is done on arrays.

The code runs on fake tensors, below autograd. So autocast has already put in its casts, and an
operator such as `linear` or `layer_norm` arrives whole. Each fake tensor carries an `Alias`. An
operator is looked up in the table, then decomposed by PyTorch's rules, and then left to PyTorch.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from rabbet import arrays as rb
from rabbet.arrays import Array, random
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.base import dtypes
from rabbet.base.errors import BoundsError, RabbetError
from rabbet.graph.values import Type
from rabbet.interop.arithmetic import check
from rabbet.interop.pytorch import attention, fallback
from rabbet.interop.pytorch.aliases import Alias, View, journal
from rabbet.interop.pytorch.errors import Unsupported
from rabbet.interop.pytorch.operators import TABLE, shapes, spectra
from rabbet.interop.pytorch.operators.table import Entry, Like, cast
from rabbet.interop.pytorch.schemas import (
    Arguments,
    Operator,
    ambient_autocast,
    by_name,
    by_position,
    for_entry,
    functional_form,
    is_composite,
    table_entry,
    written_argument,
)
from rabbet.interop.pytorch.symbols import SYMBOLIC, Symbols, as_dim
from rabbet.interop.pytorch.tensors import TORCH_DTYPES, check_plain, dtype_of, to_numpy
from rabbet.jit.guards.recording import unrecorded
from rabbet.transforms import stop_gradient

aten = torch.ops.aten

_QUESTIONS = {"device", "size", "stride", "dim", "numel", "storage_offset", "is_contiguous"}
_QUESTIONS |= {"layout", "is_same_size", "result_type", "promote_types", "can_cast", "is_signed"}
_QUESTIONS |= {"is_floating_point", "is_complex", "is_strides_like_format", "is_pinned"}
_QUESTIONS |= {"is_non_overlapping_and_dense", "_assert_tensor_metadata", "_fused_sdp_choice"}
_OF_DATA: dict[str, Callable[[Array], Any]] = {
    "item": Array.item,
    "_local_scalar_dense": Array.item,
    "is_nonzero": bool,
}
_STATISTICS = ("running_mean", "running_var")  # written, though their schemas do not say so
_OWN_GRADIENT = {"embedding"}  # not that of their decomposition
_UNKNOWABLE = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)


class Translation(TorchDispatchMode):  # type: ignore[misc]
    """With `fell_back`, an operator that has no translation runs in PyTorch, and is noted there."""

    supports_higher_order_operators = True

    def __init__(self, shape_env: Any = None, fell_back: dict[str, str] | None = None) -> None:
        super().__init__()
        self.fakes = fake_tensor.FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)
        self.symbols, self.fell_back = Symbols(), fell_back
        self._real: dict[int, tuple[Tensor, Tensor]] = {}  # each with the fake that stands for it
        self._constants: set[Alias] = set()
        self.decomposing = 0  # how many decompositions are under way

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        # The flag is off where the caller is itself the forward of an autograd function.
        below = torch._C._AutoDispatchBelowAutograd
        with torch.autograd.forward_ad._set_fwd_grad_enabled(True), self.fakes, below(), self:
            yield

    @contextlib.contextmanager
    def aside(self, what: str) -> Iterator[None]:
        """For code that is traced now, and runs at another time or never. It leaves no mark."""
        real = dict(self._real)
        with journal() as changes:
            try:
                yield
                if any(old and old["writes"] != alias.writes for alias, old in changes.items()):
                    raise Unsupported(f"{what} that writes to a tensor from outside")
            finally:
                self._real = real
                for alias, old in changes.items():
                    vars(alias).update(old)

    def tensor(self, alias: Alias, shape: Any = None, strides: Any = None) -> Tensor:
        """A fake tensor that holds an array, with PyTorch's own sizes if they are symbolic."""
        array = alias.read()
        if array.dtype not in TORCH_DTYPES:
            raise Unsupported(f"arrays of {array.dtype}")
        shape = self.symbols.symbolic(array.shape, self.fakes.shape_env) if shape is None else shape
        strides = strides or torch._prims_common.make_contiguous_strides_for(shape)
        meta = _meta(shape, strides, TORCH_DTYPES[array.dtype])
        fake = fake_tensor.FakeTensor(self.fakes, meta, torch.device("cpu"))
        fake._rabbet = alias
        return fake

    def may_stand_for(self, real: Tensor | None, fake: Tensor) -> bool:
        fits = real is not None and (real.shape, real.dtype) == (fake.shape, fake.dtype)
        return fits and self._real.get(id(real), (real, fake))[1] is fake

    def stand_for(self, real: Tensor, fake: Tensor) -> None:
        self._real[id(real)] = real, fake

    def alias(self, tensor: Tensor) -> Alias:
        alias: Alias | None = getattr(self._fake(tensor), "_rabbet", None)
        if alias is None:
            raise Unsupported("a tensor that no translated operator gives")
        return alias

    def _fake(self, tensor: Tensor) -> Tensor:
        """A real tensor that stands for nothing else is a constant."""
        if isinstance(tensor, fake_tensor.FakeTensor):
            return tensor
        if id(tensor) not in self._real:
            if tensor.requires_grad or hasattr(tensor, "_is_placeholder"):
                raise Unsupported("a parameter or buffer that the Module does not hold")
            with torch.utils._python_dispatch._disable_current_modes():
                check_plain(tensor)
                constant = Alias(rb.asarray(to_numpy(tensor)))
            self._constants.add(constant)
            self.stand_for(tensor, self.tensor(constant, tensor.shape, tensor.stride()))
        return self._real[id(tensor)][1]

    def __torch_dispatch__(
        self, op: Operator, types: Any, args: Any = (), kwargs: Arguments | None = None
    ) -> Any:
        if not isinstance(op, torch._ops.OpOverload):
            raise Unsupported(f"the higher-order operator {op.name()}")
        if op._opname.removeprefix("sym_") in _QUESTIONS or op.namespace == "profiler":
            return op(*args, **kwargs or {})
        if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
            raise Unsupported("an autograd function whose own backward would be lost")
        with unrecorded():
            given = by_name(op, args, kwargs or {})
            arguments = pytree.tree_map_only(Tensor, self._fake, given)
            if op is aten.lift_fresh.default:  # `torch.tensor` has just made it, so it may change
                self._constants.discard(self.alias(args[0]))
                return arguments["self"]
            result = self._dispatch(op, arguments)
            return given[target] if (target := written_argument(op)) else result

    def _dispatch(self, op: Operator, arguments: Arguments) -> Any:
        if op.namespace == "aten" and op._opname in _OF_DATA:
            return self._data(op, arguments["self"])
        if op is aten._is_all_true.default and self.fell_back is None:
            return self._asserted(arguments["self"])
        if (
            self.fell_back is not None
            and _has_sparse_gradient(arguments)
            and not self._reads_input_table(op, arguments)
        ):
            raise Unsupported(f"{op} (its gradient is a sparse tensor)")
        if op is aten.multilabel_margin_loss.default and arguments["self"].ndim < 2:
            raise Unsupported(f"{op} (PyTorch's fake kernel gets the shape for one sample wrong)")
        if (functional := functional_form(op)) is not None:
            return self._write(op, functional, arguments)
        reason: Exception = Unsupported("Rabbet lacks it")
        for way in (self._from_table, self._decomposed):
            try:
                if (result := way(op, arguments)) is not NotImplemented:
                    return result
            except BoundsError:
                raise
            except RabbetError as error:
                reason = error
        if _is_of_complex(op, arguments):
            raise Unsupported(f"{op} of complex tensors ({reason})") from reason
        if self.fell_back is None or self.decomposing:
            raise Unsupported(f"{op} ({reason})") from reason
        result = self._in_pytorch(op, arguments)
        self.fell_back.setdefault(str(op), str(reason))
        return result

    def _asserted(self, tensor: Tensor) -> Tensor:
        """PyTorch asks this only in order to raise, which the program can do as it runs."""
        message = (
            "a check of PyTorch's failed, such as that of a distribution's parameters or value"
        )
        check(self.alias(tensor).read(), message)
        return self.tensor(Alias(rb.asarray(True)), ())

    def _reads_input_table(self, op: Operator, arguments: Arguments) -> bool:
        """Whether it looks rows up in an input as that came, whose gradient can leave as rows."""
        if op._opname not in ("embedding", "embedding_bag"):
            return False
        table = arguments["weight"]
        alias = self.alias(table)
        given = getattr(table, "_is_input", False) and table.is_contiguous() and not alias.writes
        return given or not alias.differentiable

    def _data(self, op: Operator, tensor: Tensor) -> Any:
        if hasattr(tensor, "_number") and op._opname != "is_nonzero":
            return tensor._number  # a Python number that `torch.compile` passes as a tensor
        try:
            return _OF_DATA[op._opname](stop_gradient(self.alias(tensor).read()))
        except RabbetError as error:
            raise Unsupported(f"{op} (Python asks for a value that is not known yet)") from error

    def _faked(self, op: Operator, arguments: Arguments, entry: Entry | None = None) -> Any:
        """The operator's results as fake tensors."""
        args, kwargs = by_position(op, arguments)
        # Without its Python dispatcher, PyTorch takes C++ rules that fix the value of a symbol.
        symbolic = enable_python_dispatcher if self.symbols else contextlib.nullcontext
        try:
            with ambient_autocast(op), symbolic():
                rule = op.decompose if is_composite(op) else op
                results = entry.fake(arguments) if entry and entry.fake else rule(*args, **kwargs)
        except _UNKNOWABLE as error:
            raise Unsupported(f"{op} (its result's shape depends on data)") from error
        for tensor in _tensors(results):
            check_plain(tensor, _is_of_complex(op, arguments))
        return results

    def _like(self, tensor: Tensor) -> Like:
        return Like(self.symbols.shape(tensor.shape), dtype_of(tensor, may_be_complex=True))

    def _operand(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return self.alias(argument).read()
        if isinstance(argument, list | tuple):
            return [self._operand(item) for item in argument]
        return self.symbols.number(argument)

    def _from_table(self, op: Operator, arguments: Arguments) -> Any:
        entry = table_entry(op, _is_of_complex(op, arguments))
        if entry is None:
            return NotImplemented
        results = self._faked(op, arguments, entry)
        if entry.prepare:
            arguments = dict(arguments)
            entry.prepare(arguments)
        operands = for_entry(op, entry, {k: self._operand(x) for k, x in arguments.items()})
        likes = [self._like(tensor) for tensor in _tensors(results)]
        if "like" in entry.parameters:
            operands["like"] = likes[0]
        before = {k: operands[k] for k in _STATISTICS if operands.get(k) is not None}
        operands |= {name: array.copy() for name, array in before.items()}
        untouched = {name: operands[name]._value for name in before}

        def compute(first: Any) -> list[Array]:
            arrays = entry.function(**operands | {entry.parameters[0]: first})
            arrays = [arrays] if isinstance(arrays, Array) else arrays or []
            return [_fitted(array, like) for array, like in zip(arrays, likes)]

        arrays = [
            cast(y, like.dtype) for y, like in zip(compute(operands[entry.parameters[0]]), likes)
        ]
        for name in before:
            if operands[name]._value is not untouched[name]:
                self._store(arguments[name], operands[name], False, False)
        source = next(iter(arguments.values()))
        for place, (tensor, array) in enumerate(zip(_tensors(results), arrays)):
            if tensor is source:
                continue
            if isinstance(source, Tensor) and torch._C._is_alias_of(tensor, source):
                view = functools.partial(_same_kind, compute, place)
                self._hold_view(op, entry, tensor, array, source, view)
            else:
                self._hold(tensor, array, arguments)
                aliases = pytree.tree_map_only(Tensor, self.alias, list(arguments.values()))
                attention.follow(op._opname, aliases, tensor._rabbet, torch.is_grad_enabled())
        return results

    def _hold(self, tensor: Tensor, array: Array, arguments: Arguments) -> None:
        sources = map(self.alias, _tensors(arguments))
        follows = array.dtype in dtypes.INEXACT and any(x.differentiable for x in sources)
        if follows and not torch.is_grad_enabled():
            array, follows = stop_gradient(array), False
        tensor._rabbet = Alias(array, follows)

    def _hold_view(
        self,
        op: Operator,
        entry: Entry,
        tensor: Tensor,
        array: Array,
        source: Tensor,
        function: Callable[[Array], Array],
    ) -> None:
        parent = self.alias(source)
        if parent.view is None:
            parent.form = _meta(source.shape, source.stride(), source.dtype)
        detached = op is aten.detach.default or not torch.is_grad_enabled()
        in_order = entry.function in (shapes.reshape, TABLE["alias"].function)
        view = View(parent, function, in_order, detached)
        array = stop_gradient(array) if detached and parent.differentiable else array
        tensor._rabbet = Alias(array, parent.differentiable and not detached, view)

    def _store(self, tensor: Tensor, array: Array, differentiable: bool, recorded: bool) -> None:
        alias = self.alias(tensor)
        if alias.root in self._constants:
            raise Unsupported("a write to a tensor that is neither a parameter nor a buffer")
        alias.write(cast(array, dtype_of(tensor)), differentiable, recorded)

    def _write(self, op: Operator, functional: Operator, arguments: Arguments) -> Any:
        """An in-place or `out=` operator, by way of the one that gives a new tensor."""
        target = arguments[written_argument(op)]
        changes_view = torch.Tag.inplace_view in op.tags
        if changes_view and self.alias(target).view is None and getattr(target, "_is_input", False):
            raise Unsupported(f"{op} (it changes the shape of an input)")
        renamed = dict(zip([a.name for a in functional._schema.arguments], arguments.values()))
        result = self._dispatch(functional, renamed)
        if "out" in arguments and result.shape != target.shape:
            raise Unsupported(f"{op} (it resizes its result)")
        new = self.alias(result)
        if changes_view:
            if op is not aten.detach_.default:
                self._faked(op, arguments)
            target._rabbet = new
        elif new is not self.alias(target):
            self._store(target, new.read(), new.differentiable, torch.is_grad_enabled())
            if self.alias(target).view is None and new.read().dtype == dtype_of(target):
                target._rabbet.attention = new.attention
        return target

    @contextlib.contextmanager
    def _in_parts(self) -> Iterator[None]:
        """If a part has no translation, it is the whole operator that PyTorch runs."""
        self.decomposing += 1
        try:
            with self:
                yield
        finally:
            self.decomposing -= 1

    def _decomposed(self, op: Operator, arguments: Arguments) -> Any:
        args, kwargs = by_position(op, arguments)
        if is_composite(op):
            with ambient_autocast(op), self._in_parts():
                return op.decompose(*args, **kwargs)
        if _is_of_complex(op, arguments):
            return NotImplemented
        if op not in decomposition_table or op._schema.is_mutable or op._opname in _OWN_GRADIENT:
            return NotImplemented
        results = self._faked(op, arguments)
        with self._in_parts():
            found = decomposition_table[op](*args, **kwargs)
        if found is NotImplemented or op.is_view:
            return found
        # The results keep the strides that the operator itself would give them.
        for tensor, other in zip(_tensors(results), _tensors(found), strict=True):
            array = _fitted(self.alias(other).read(), self._like(tensor))
            self._hold(tensor, cast(array, dtype_of(tensor)), arguments)
        return results

    def _in_pytorch(self, op: Operator, arguments: Arguments) -> Any:
        results = self._faked(op, arguments)
        outputs, inputs = _tensors(results), _tensors(arguments)
        leaves, structure = pytree.tree_flatten(arguments)
        writes = op._schema.is_mutable or any(arguments.get(x) is not None for x in _STATISTICS)
        if writes or op.is_view or op._opname.startswith(("as_strided", "resize", "set")):
            raise Unsupported(f"{op} (it changes memory, or depends on its layout)")
        if not outputs or len(outputs) != len(pytree.tree_leaves(results)):
            raise Unsupported(f"{op} (it gives something other than tensors)")
        if any(isinstance(x, torch.Generator | torch.SymFloat) for x in leaves):
            raise Unsupported(f"{op} (it takes a generator or a symbolic float)")
        kinds = [Tensor if isinstance(x, Tensor) else type(x) for x in leaves]
        fixed = [None if isinstance(x, (Tensor, *SYMBOLIC)) else x for x in leaves]

        def function(tensors: list[Tensor], sizes: tuple[int, ...]) -> Sequence[Tensor]:
            given = {Tensor: iter(tensors), torch.SymInt: iter(sizes)}
            filled = [next(given[kind]) if kind in given else x for kind, x in zip(kinds, fixed)]
            args, kwargs = by_position(op, pytree.tree_unflatten(filled, structure))
            return _tensors(op(*args, **kwargs))

        call = fallback.Call(str(op), function)
        operands = [as_value(self.alias(x).read()) for x in inputs]
        if torch.Tag.nondeterministic_seeded in op.tags:
            call, operands = fallback.seeded(call), [*operands, as_value(random.integers(2**62))]
        sizes = [as_dim(self.symbols.number(x)) for x in leaves if isinstance(x, torch.SymInt)]
        likes = map(self._like, outputs)
        types = [Type(dtype, tuple(map(as_dim, shape))) for shape, dtype in likes]
        for tensor, value in zip(outputs, fallback.in_pytorch(call, operands, sizes, types)):
            self._hold(tensor, wrap(value), arguments)
        return results


def _has_sparse_gradient(arguments: Arguments) -> bool:
    asked = arguments.get("sparse") is True or arguments.get("sparse_grad") is True
    return asked and torch.is_grad_enabled()


def _is_of_complex(op: Operator, arguments: Arguments) -> bool:
    return op._opname in spectra.FROM_REAL or any(x.dtype.is_complex for x in _tensors(arguments))


def _meta(shape: Any, strides: Any, dtype: Any) -> Tensor:
    with torch._C._DisableTorchDispatch(), torch.inference_mode(False):
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def _tensors(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _same_kind(compute: Callable[[Array], list[Array]], place: int, x: Array) -> Array:
    return compute(x)[place]


def _fitted(array: Array, like: Like) -> Array:
    """A result with PyTorch's expression for each named size."""
    if array.ndim == len(like.shape):
        for axis, (size, wanted) in enumerate(zip(array.shape, like.shape)):
            if repr(size) != repr(wanted) and not type(size) is type(wanted) is int:
                array = shapes.window(array, axis, 0, wanted)
    if repr(array.shape) != repr(like.shape):
        raise Unsupported(f"its shape would be {array.shape}, and PyTorch's is {like.shape}")
    return array
