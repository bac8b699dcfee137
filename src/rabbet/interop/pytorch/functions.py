"""A `torch.autograd.Function` as a `custom_vjp`.

Its forward is translated in place, with no gradient. Its backward is traced straight afterwards,
while the fake tensors that it reads are still there, and that graph is the outputs' gradient rule.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, _is_setup_context_defined

from rabbet.arrays import Array
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.arrays.tracing import Traced, trace
from rabbet.base.errors import TraceError
from rabbet.graph.builder import thread
from rabbet.graph.interpreter import replay
from rabbet.graph.values import Type, Value
from rabbet.interop.pytorch.aliases import Alias
from rabbet.interop.pytorch.errors import Unsupported, place_of
from rabbet.interop.pytorch.translation import Translation
from rabbet.transforms import custom_vjp


class _Context(FunctionCtx):  # type: ignore[misc]
    to_save = dirty_tensors = non_differentiable = ()

    def __init__(self, needs: Sequence[bool]) -> None:
        self.needs_input_grad = tuple(needs)

    @property
    def saved_tensors(self) -> tuple[Tensor, ...]:
        return self.to_save


def apply(translation: Translation, function: Any, *args: Any, **kwargs: Any) -> Any:
    ctx = _Context([isinstance(x, Tensor) and translation.alias(x).differentiable for x in args])
    wanted = {
        at: translation.alias(x).read() for at, x in enumerate(args) if ctx.needs_input_grad[at]
    }
    with torch.no_grad():
        if _is_setup_context_defined(function.setup_context):
            result = function.forward(*args, **kwargs)
            function.setup_context(ctx, args, result)
        else:
            result = function.forward(ctx, *args, **kwargs)
    if not (wanted and torch.is_grad_enabled() and (thread.trace or thread.tapes)):
        return result
    items = list(result) if isinstance(result, tuple) else [result]
    outputs = {
        at: translation.alias(y).read()
        for at, y in enumerate(items)
        if isinstance(y, Tensor) and y.is_floating_point() and not _among(y, ctx.non_differentiable)
    }

    def backward(*cotangents: Value) -> list[Value]:
        given = [torch.zeros_like(y) if isinstance(y, Tensor) else None for y in items]
        for at, cotangent in zip(outputs, cotangents):
            given[at] = translation.tensor(Alias(wrap(cotangent), True), items[at].shape)
        own = function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
        with torch.autocast("cpu", enabled=False):
            found = own(ctx, *given)
        found = found if isinstance(found, tuple | list) else (found,)
        for at in [at for at in wanted if found[at] is None]:
            del wanted[at]
        gradients = [found[at].sum_to_size(args[at].shape).to(args[at].dtype) for at in wanted]
        return [as_value(translation.alias(g).read()) for g in gradients]

    name = f"the backward of {function.__name__}"
    try:
        with translation.aside(name), torch.enable_grad():
            traced = trace(name, backward, [Type(y.dtype, y.shape) for y in outputs.values()])
        if traced.written:
            raise Unsupported(f"{name}, which draws random numbers")
    except Exception as error:
        if translation.fell_back is not None:
            raise
        # A model that is only run forward does not need it.
        arrays = _with_error(f"from_torch cannot convert {name} ({error}), at {place_of(error)}")
    else:
        arrays = _with_gradient(traced)
    for at, array in zip(outputs, arrays(list(wanted.values()), list(outputs.values()))):
        if _among(y := items[at], ctx.dirty_tensors):
            translation.alias(y).write(array, True, True)
        else:
            items[at] = translation.tensor(Alias(array, bool(wanted)), y.shape, y.stride())
    return tuple(items) if isinstance(result, tuple) else items[0]


def _among(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    return any(tensor is other for other in others)


Attach = Callable[[list[Array], list[Array]], list[Array]]  # from inputs and outputs, to outputs


def _with_gradient(traced: Traced) -> Attach:
    def attach(inputs: list[Array], outputs: list[Array]) -> list[Array]:
        places = {id(y): at for at, y in enumerate(outputs)}
        own = [places.get(id(x)) for x in traced.captured]
        function = custom_vjp(lambda inputs, outputs, saved: outputs)

        def forward(inputs: list[Array], outputs: list[Array], saved: list[Array]) -> Any:
            if any(at is not None for at in own):  # A saved output has this rule for its gradient.
                outputs = function(inputs, outputs, saved)
            return outputs, [x if at is None else outputs[at] for at, x in zip(own, saved)]

        def backward(saved: list[Array], cotangents: list[Array]) -> Any:
            gradients = replay(traced.graph, list(map(as_value, (*cotangents, *saved))))
            return list(map(wrap, gradients)), None, None

        function.defvjp(forward, backward)
        return function(inputs, outputs, list(map(wrap, traced.read_captured())))

    return attach


def _with_error(message: str) -> Attach:
    def backward(*_: Any) -> Any:
        raise TraceError(message)

    function = custom_vjp(lambda inputs, outputs: outputs)
    function.defvjp(lambda inputs, outputs: (outputs, None), backward)
    return function
