"""What PyTorch does above its dispatcher: `Function.apply`, `checkpoint`, `cond` and some flags.

No dispatch mode sees these, so a translation has to divert them while it runs. The
operators that Dynamo makes of the first two call the same Python, which serves both doors.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch._higher_order_ops import utils as operator_utils
from torch._prims_common import is_contiguous_or_false
from torch._subclasses import FakeTensor
from torch.autograd.function import _SingleLevelFunction
from torch.distributions import constraints
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from rabbet.arrays import Array
from rabbet.interop.pytorch import functions
from rabbet.interop.pytorch.aliases import Alias, journal
from rabbet.interop.pytorch.errors import Unsupported
from rabbet.interop.pytorch.sparse import SparseTranslation
from rabbet.interop.pytorch.tensors import promoted_dtype
from rabbet.interop.pytorch.translation import Translation
from rabbet.jit.locks import ForkSafeLock
from rabbet.nn.functional import gaussian_nll_loss
from rabbet.transforms import checkpoint, cond, stop_gradient

_OPTIONS = "use_reentrant context_fn determinism_check debug early_stop preserve_rng_state"


def _checkpoint(_: Translation, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Its outputs are all that it leaves in a tensor, be that a result, a buffer or a cache."""
    kwargs = {name: value for name, value in kwargs.items() if name not in _OPTIONS.split()}
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    results: list[Any] = []
    aliases: list[Alias] = []

    def body() -> list[Array]:
        with journal() as changes:
            results.append(function(*args, **kwargs))
        aliases.extend(changes)
        return [alias.read() for alias in aliases]

    for array, alias in zip(checkpoint(body)(), aliases):
        alias.replace(array)
    return results[0]


def _cond(translation: Translation, predicate: Any, *rest: Any) -> Any:
    *branches, operands = rest
    found: list[tuple[list[Any], Any, list[bool]]] = []

    def arrays_of(branch: Callable[..., Any]) -> list[Array]:
        with translation.aside("a branch of torch.cond"), translation:
            leaves, structure = pytree.tree_flatten(branch(*operands))
            if not all(isinstance(y, Tensor) for y in leaves):
                raise Unsupported("a branch of torch.cond that gives something other than tensors")
            aliases = list(map(translation.alias, leaves))
            found.append((leaves, structure, [alias.differentiable for alias in aliases]))
            return [alias.read() for alias in aliases]

    if not isinstance(predicate, Tensor):
        with translation:
            return branches[0 if predicate else 1](*operands)
    truth = translation.alias(predicate).read().reshape(()) != 0
    arrays = cond(truth, *(functools.partial(arrays_of, branch) for branch in branches))
    (leaves, structure, _), flags = found[0], zip(*(each[2] for each in found))
    tensors = [
        translation.tensor(Alias(array, any(follows)), y.shape)
        for array, follows, y in zip(arrays, flags, leaves)
    ]
    return pytree.tree_unflatten(tensors, structure)


for _mode in Translation, SparseTranslation:  # PyTorch looks up a mode's exact class.
    torch.ops.higher_order.cond.py_impl(_mode)(_cond)


def _gaussian_loss(translation: Translation, *args: Any, **kwargs: Any) -> Tensor:
    """PyTorch's own branches on whether a variance is negative, which ours checks as it runs."""
    aliases = [translation.alias(x) for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    follows = torch.is_grad_enabled() and any(alias.differentiable for alias in aliases)
    args, kwargs = pytree.tree_map_only(
        Tensor, lambda x: translation.alias(x).read(), (args, kwargs)
    )
    dtype = promoted_dtype(*(alias.read() for alias in aliases))
    loss = gaussian_nll_loss(*args, **kwargs).astype(dtype)
    return translation.tensor(Alias(loss if follows else stop_gradient(loss), follows))


def _uncompiled(_: Translation, function: Callable[..., Any], args: Sequence[Any]) -> Any:
    return function(*args)


def _requires_grad(translation: Translation, tensor: Tensor) -> bool:
    """Below autograd no fake tensor does, and code that asks might then leave a gradient out."""
    if translation.decomposing or not hasattr(tensor, "_rabbet"):
        return _FLAG.__get__(tensor)
    return translation.alias(tensor).differentiable


def _register_hook(*_: Any) -> None:
    raise Unsupported("a hook on a tensor's gradient")


def _is_positive_definite(_: Translation, constraint: Any, matrix: Tensor) -> Tensor:
    """PyTorch's own branches on the data. Here the factorisation raises where it fails."""
    diagonal = torch.linalg.cholesky(matrix).diagonal(dim1=-2, dim2=-1)
    return constraints.symmetric.check(matrix) & (diagonal > 0).all(-1)


def _contiguous(tensor: FakeTensor, *, memory_format: Any = torch.contiguous_format) -> Tensor:
    """PyTorch's own assumes that a named size is not 1, where a 1 would save the copy.

    Its rules for fake tensors call this too, at times when the translation's mode is off.
    """
    is_named = any(each.fakes is tensor.fake_mode and each.symbols for each in [*_translations])
    if not is_named or memory_format != torch.contiguous_format:
        return Tensor.contiguous(tensor, memory_format=memory_format)
    return tensor if is_contiguous_or_false(tensor) else tensor.clone(memory_format=memory_format)


def _affine_grid(_: Translation, theta: Tensor, size: Any, align_corners: Any = None) -> Tensor:
    """PyTorch's own looks for the least size, and so assumes an order of the named ones."""
    return torch.affine_grid_generator(theta, size, bool(align_corners))


def _diverted(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    """Other threads, and operators that fall back, still get PyTorch's."""

    def call(*args: Any, **kwargs: Any) -> Any:
        for mode in reversed(_get_current_dispatch_mode_stack()):
            if isinstance(mode, Translation):
                return ours(mode, *args, **kwargs)
        return theirs(*args, **kwargs)

    return call


def _their_apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    return super(_SingleLevelFunction, cls).apply(*args, **kwargs)


# Users bind the public names at import, so these are names that PyTorch looks up at each call.
_their_checkpoint = torch.utils.checkpoint.checkpoint.__wrapped__
_FLAG = Tensor.requires_grad
_DEFINITE = type(constraints.positive_definite)
_DIVERSIONS: dict[tuple[Any, str], Any] = {
    (FakeTensor, "requires_grad"): property(
        _diverted(_requires_grad, _FLAG.__get__), _FLAG.__set__
    ),
    (FakeTensor, "register_hook"): _diverted(_register_hook, Tensor.register_hook),
    (FakeTensor, "contiguous"): _contiguous,
    (torch.nn.functional, "affine_grid"): _diverted(_affine_grid, torch.nn.functional.affine_grid),
    (_SingleLevelFunction, "apply"): classmethod(_diverted(functions.apply, _their_apply)),
    (_their_checkpoint, "__dynamo_disable"): _diverted(
        _checkpoint, torch.compiler.disable(_their_checkpoint)
    ),
    (_DEFINITE, "check"): _diverted(_is_positive_definite, _DEFINITE.check),
    (torch.nn.functional, "gaussian_nll_loss"): _diverted(
        _gaussian_loss, torch.nn.functional.gaussian_nll_loss
    ),
    (operator_utils, "_hop_compile_and_call"): _diverted(
        _uncompiled, operator_utils._hop_compile_and_call
    ),
}
_counting, _undo = ForkSafeLock(), contextlib.ExitStack()
_translations: list[Translation] = []


@contextlib.contextmanager
def running(translation: Translation) -> Iterator[None]:
    with _counting.lock:
        for (owner, name), ours in () if _translations else _DIVERSIONS.items():
            if name in vars(owner):
                _undo.callback(setattr, owner, name, vars(owner)[name])
            else:
                _undo.callback(delattr, owner, name)
            setattr(owner, name, ours)
        _translations.append(translation)
    try:
        with translation.running():
            yield
    finally:
        with _counting.lock:
            _translations.remove(translation)
            if not _translations:
                _undo.close()
