"""An operator that has no translation, as a primitive whose reference calls PyTorch."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from rabbet.base.sizes import Dim
from rabbet.graph.nodes import Application, Primitive
from rabbet.graph.values import Type, Value
from rabbet.interop.pytorch.tensors import from_numpy, to_numpy
from rabbet.primitives.tape import or_zeros

Key, _keys = torch._C.DispatchKey, torch._C.DispatchKeySet
_INCLUDED = _keys(Key.BackendSelect) | _keys(Key.ADInplaceOrView)  # as in a new thread


@dataclass(frozen=True, eq=False)
class Call:
    """`function(tensors, sizes)` gives tensors, and writes to none that it is given."""

    name: str
    function: Callable[[list[Tensor], tuple[int, ...]], Sequence[Tensor]]

    def __repr__(self) -> str:
        return f"<{self.name} {id(self):#x}>"  # which tells programs apart in the caches


@contextlib.contextmanager
def as_in_plain_eager() -> Iterator[None]:
    """Whatever modes the caller is in: a constant is folded in the middle of a translation."""
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch._C._ForceDispatchKeyGuard(_INCLUDED, _keys(Key.AutocastCPU)),
    ):
        yield


def _run(*arrays: np.ndarray, call: Call, sizes: tuple[int, ...], types: Any) -> list[np.ndarray]:
    with as_in_plain_eager(), torch.no_grad():
        tensors = [from_numpy(np.array(data, order="C")) for data in arrays]
        results = [to_numpy(y.to_dense()) for y in call.function(tensors, sizes)]
    found = [(y.dtype, y.shape) for y in results]
    if found != list(types):
        raise RuntimeError(f"{call.name} gave {found}, though its fake kernel said {list(types)}")
    return results


def _gradient(step: Application, *cotangents: Value | None) -> list[Value | None]:
    """PyTorch's own, of the operator run again."""
    call, count = step.params["call"], len(step.inputs)
    seeded = [g is not None for g in cotangents]

    def pull(tensors: list[Tensor], sizes: tuple[int, ...]) -> list[Tensor]:
        inputs, seeds, again = tensors[:count], tensors[count:], torch.is_grad_enabled()
        with torch.enable_grad():
            sources = [x.requires_grad_() for x in compress(inputs, step.needs)]
            outputs = compress(call.function(inputs, sizes), seeded)
            pairs = [(y, g) for y, g in zip(outputs, seeds) if y.requires_grad]
            if not pairs:
                return [torch.zeros_like(x) for x in sources]
            ys, gs = zip(*pairs)
            return torch.autograd.grad(ys, sources, gs, create_graph=again, materialize_grads=True)

    wanted = [x.type for x in compress(step.inputs, step.needs)]
    operands = [*step.inputs, *compress(map(or_zeros, cotangents, step.outputs), seeded)]
    name = f"the gradient of {call.name}"
    found = iter(in_pytorch(Call(name, pull), operands, step.params["sizes"], wanted))
    return [next(found) if needed else None for needed in step.needs]


_torch_call = Primitive(
    "torch_call",
    lambda *_, call, sizes, types: [Type(*type) for type in types],
    _run,
    _gradient,
)


def in_pytorch(
    call: Call, operands: Sequence[Value], sizes: Sequence[Dim], types: Sequence[Type]
) -> Sequence[Value]:
    results = tuple([(type.dtype, type.shape) for type in types])
    return _torch_call.bind(*operands, call=call, sizes=tuple(sizes), types=results)


def seeded(call: Call) -> Call:
    """A call that draws, with its seed as a last operand, so that its gradient draws the same."""

    def function(tensors: list[Tensor], sizes: tuple[int, ...]) -> Sequence[Tensor]:
        with contextlib.ExitStack() as stack:
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(int(tensors[-1]))
            return call.function(tensors[:-1], sizes)

    return Call(call.name, function)
