"""The optimizers. Each update but Muon's is one elementwise pass, after all the scalar work.

`foreach` and `fused` are accepted for PyTorch's sake and change nothing.
"""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.devices import CPU
from rabbet.base.arguments import as_int
from rabbet.base.errors import SettingError
from rabbet.graph.builder import thread, warn
from rabbet.optim.groups import Count, ParamGroup
from rabbet.optim.optimizer import Optimizer
from rabbet.transforms.autodiff.sparse import SparseGradient, is_sparse

Settings = Mapping[str, Any]
Arrays = dict[str, Array]


def _flushed(moment: Array) -> Array:
    """Zero in place of a moment that is about to be subnormal, where arithmetic is slow.

    The margin keeps its product with a learning rate normal too.
    """
    return rb.where(abs(moment) < float(rb.finfo(moment.dtype).smallest_normal) * 2**16, 0, moment)


def _flushed_square(square: Array) -> Array:
    """Likewise for a second moment, which has no sign and needs no margin."""
    return rb.where(square < float(rb.finfo(square.dtype).smallest_normal), 0, square)


def _mean_square(old: Array, new: Array, keep: Array, take: Array) -> Array:
    return _flushed_square(old * keep + new * take * new)


def _bias_correction(beta: Array, step: Array) -> Array:
    """1 - beta**step. In float32 that subtraction would leave three digits of it."""
    return 1 - beta**step if step.dtype == rb.float64 else -rb.expm1(step * rb.log(beta))


def _decayed(grad: Array, param: Array, settings: Settings) -> Array:
    decay = settings["weight_decay"]
    if thread.trace is None and grad.device == CPU and not decay:  # Eagerly it is three passes.
        return grad
    # Selecting keeps an infinite weight, such as a fixed mask, from giving NaN without decay.
    return rb.where(decay == 0, grad, grad + param * decay)


def _kept(group: Settings) -> Array:
    """The share of a weight that decoupled decay leaves."""
    return 1 - group["lr"] * group["weight_decay"]


def _with_either_decay(param: Array, grad: Array, settings: Settings) -> tuple[Array, Array]:
    if settings["decoupled_weight_decay"]:
        return param * settings["keep"], grad
    return param, _decayed(grad, param, settings)


def _corrections(group: Settings, step: Array) -> tuple[tuple[Array, Array], Array, Array]:
    """A gradient's share in each of Adam's moments, the rate with the first's bias corrected, and
    the bias of the second's root.
    """
    first, second = group["betas"]
    rate = group["lr"] / _bias_correction(first, step)
    return (1 - first, 1 - second), rate, rb.sqrt(_bias_correction(second, step))


def _moments(grad: Array, state: Arrays, settings: Settings) -> tuple[Array, Array]:
    """Adam's two moments, brought up to date."""
    (first, second), (take, take_square) = settings["betas"], settings["takes"]
    mean = state["exp_avg"] = _flushed(state["exp_avg"] * first + grad * take)
    square = state["exp_avg_sq"] = _mean_square(state["exp_avg_sq"], grad, second, take_square)
    return mean, square


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum, classical or Nesterov's."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        floats = floats_of(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay)
        super().__init__(params, floats | {"nesterov": nesterov, "maximize": maximize})

    def _check(self, group: ParamGroup) -> None:
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise SettingError("Nesterov momentum needs a momentum above 0 and no dampening")

    def initial_state(self, group: ParamGroup) -> dict[str, float]:
        return {"momentum_buffer": 0} if group.has_momentum else {}

    def _goes_by_rows(self, group: ParamGroup) -> bool:
        # A subclass's own update may move a row that has no gradient.
        is_plain = type(self).update is SGD.update and not group.has_momentum
        return is_plain and group.rules_out_decay()

    def coefficients(self, group: Settings, step: Array) -> dict[str, Any]:
        return {"take": rb.where((step == 1) | (group["momentum"] == 0), 1, 1 - group["dampening"])}

    def update(self, param: Array, grad: Array, state: Arrays, settings: Settings) -> Array:
        grad, momentum = _decayed(grad, param, settings), settings["momentum"]
        if state:
            velocity = _flushed(state["momentum_buffer"] * momentum + grad * settings["take"])
            state["momentum_buffer"] = velocity
            grad = grad + velocity * momentum if settings["nesterov"] else velocity
        return param - grad * settings["lr"]


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), and with `amsgrad` AMSGrad (Reddi and others, 2018)."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            floats_of(lr=lr, eps=eps, weight_decay=weight_decay)
            | _betas(betas)
            | {"amsgrad": amsgrad, "maximize": maximize}
            | {"decoupled_weight_decay": decoupled_weight_decay},
        )

    def initial_state(self, group: ParamGroup) -> dict[str, float]:
        moments: dict[str, float] = {"exp_avg": 0, "exp_avg_sq": 0}
        return moments | {"max_exp_avg_sq": 0} if group["amsgrad"] else moments

    def coefficients(self, group: Settings, step: Array) -> dict[str, Any]:
        takes, rate, unbias = _corrections(group, step)
        # Scaling the rate and eps spares each element the correction of its variance.
        scaled = {"rate": rate * unbias, "floor": group["eps"] * unbias}
        return scaled | {"takes": takes, "keep": _kept(group)}

    def update(self, param: Array, grad: Array, state: Arrays, settings: Settings) -> Array:
        param, grad = _with_either_decay(param, grad, settings)
        mean, square = _moments(grad, state, settings)
        if settings["amsgrad"]:
            square = state["max_exp_avg_sq"] = rb.maximum(state["max_exp_avg_sq"], square)
        return param - mean / (rb.sqrt(square) + settings["floor"]) * settings["rate"]


class AdamW(Adam):
    """Adam, with weight decay kept out of the moments (Loshchilov and Hutter, 2019)."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            decoupled_weight_decay=True,
        )


class SparseAdam(Optimizer):
    """Adam for tables with sparse gradients. Only the rows that were looked up, and their moments,
    change. As in PyTorch, `eps` is added before the correction of the variance's bias.
    """

    _is_lazy = _takes_only_matrices = True

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, floats_of(lr=lr, eps=eps) | _betas(betas) | {"maximize": maximize})

    def _check(self, group: ParamGroup) -> None:
        if not group["eps"]:
            raise SettingError("SparseAdam needs an eps above 0")

    def _goes_by_rows(self, group: ParamGroup) -> bool:
        return True

    def _accepted(self, grad: Array) -> Array:
        if is_sparse(grad):
            return grad
        warn(
            f"SparseAdam was given a dense gradient of shape {grad.shape}, so the step costs the "
            "whole table, and a row counts as looked up only if its gradient is not all zeros. "
            "Make the table with sparse=True and only look rows up in it, or give it to Adam."
        )
        return SparseGradient((grad != 0).any(axis=1), grad, len(grad))

    def initial_state(self, group: ParamGroup) -> dict[str, float]:
        return {"exp_avg": 0, "exp_avg_sq": 0}

    def coefficients(self, group: Settings, step: Array) -> dict[str, Any]:
        takes, rate, unbias = _corrections(group, step)
        return {"takes": takes, "rate": rate * unbias}

    def update(self, param: Array, grad: Array, state: Arrays, settings: Settings) -> Array:
        mean, square = _moments(grad, state, settings)
        return param - mean / (rb.sqrt(square) + settings["eps"]) * settings["rate"]


class NAdam(Optimizer):
    """Adam with Nesterov's momentum, which grows at a pace of `momentum_decay` (Dozat, 2016)."""

    _state_axes = MappingProxyType({"mu_product": 0})

    def __init__(
        self,
        params: Any,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
    ) -> None:
        floats = floats_of(lr=lr, eps=eps, weight_decay=weight_decay, momentum_decay=momentum_decay)
        options = {"decoupled_weight_decay": decoupled_weight_decay, "maximize": maximize}
        super().__init__(params, floats | _betas(betas) | options)

    def initial_state(self, group: ParamGroup) -> dict[str, float]:
        return {"mu_product": 1, "exp_avg": 0, "exp_avg_sq": 0}

    def coefficients(self, group: Settings, step: Array) -> dict[str, Any]:
        takes, _, unbias = _corrections(group, step)
        now, then = (
            group["betas"][0] * (1 - 0.96 ** (n * group["momentum_decay"]) / 2)
            for n in (step, step + 1)
        )
        scaled = {"rate": group["lr"] * unbias, "floor": group["eps"] * unbias}
        return scaled | {"takes": takes, "keep": _kept(group), "mu": now, "next_mu": then}

    def update(self, param: Array, grad: Array, state: Arrays, settings: Settings) -> Array:
        param, grad = _with_either_decay(param, grad, settings)
        mean, square = _moments(grad, state, settings)
        mu, next_mu = settings["mu"], settings["next_mu"]
        product = state["mu_product"] = _flushed(state["mu_product"] * mu)
        ahead = grad * ((1 - mu) / (1 - product)) + mean * (next_mu / (1 - product * next_mu))
        return param - ahead / (rb.sqrt(square) + settings["floor"]) * settings["rate"]


class RAdam(Optimizer):
    """Rectified Adam (Liu and others, 2020), which steps by momentum alone until its estimate of
    the variance can be trusted.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
    ) -> None:
        floats = floats_of(lr=lr, eps=eps, weight_decay=weight_decay)
        options = {"decoupled_weight_decay": decoupled_weight_decay, "maximize": maximize}
        super().__init__(params, floats | _betas(betas) | options)

    def initial_state(self, group: ParamGroup) -> dict[str, float]:
        return {"exp_avg": 0, "exp_avg_sq": 0}

    def coefficients(self, group: Settings, step: Array) -> dict[str, Any]:
        (takes, rate, unbias), second = _corrections(group, step), group["betas"][1]
        # The length of the simple moving average that the second moment is like, and its limit.
        limit = 2 / (1 - second) - 1
        length = limit - 2 * step * second**step / _bias_correction(second, step)
        ratio = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
        adapts = length > 5
        rate = rb.where(adapts, rate * unbias * rb.sqrt(ratio), rate)
        return {"takes": takes, "keep": _kept(group), "adapts": adapts, "rate": rate}

    def update(self, param: Array, grad: Array, state: Arrays, settings: Settings) -> Array:
        param, grad = _with_either_decay(param, grad, settings)
        mean, square = _moments(grad, state, settings)
        divisor = rb.where(settings["adapts"], rb.sqrt(square) + settings["eps"], 1)
        return param - mean / divisor * settings["rate"]


class Muon(Optimizer):
    """Step each matrix by its momentum, made nearly orthogonal by `ns_steps` Newton-Schulz
    iterations (Jordan and others, 2024). These are float32 or wider; PyTorch's are bfloat16.

    The rate is multiplied by sqrt(max(1, rows / columns)) or, with
    `adjust_lr_fn="match_rms_adamw"`, by 0.2 sqrt(max(rows, columns)).
    """

    _takes_only_matrices = True

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        super().__init__(
            params,
            floats_of(lr=lr, weight_decay=weight_decay, momentum=momentum, eps=eps)
            | _several("ns_coefficients", ns_coefficients, 3)
            | {"nesterov": nesterov, "adjust_lr_fn": adjust_lr_fn}
            | {"ns_steps": Count(as_int(ns_steps, "ns_steps", 0))},
        )

    def _check(self, group: Settings) -> None:
        as_int(group["ns_steps"], "ns_steps", 0)
        if (name := group["adjust_lr_fn"]) not in (None, "original", "match_rms_adamw"):
            raise SettingError(
                f"adjust_lr_fn must be None, 'original' or 'match_rms_adamw', not {name!r}"
            )

    def initial_state(self, group: ParamGroup) -> dict[str, float]:
        return {"momentum_buffer": 0}

    def coefficients(self, group: Settings, step: Array) -> dict[str, Any]:
        self._check(group)  # whose options may have been set since
        return {"keep": _kept(group), "take": 1 - group["momentum"]}

    def update(self, param: Array, grad: Array, state: Arrays, settings: Settings) -> Array:
        momentum, fresh = settings["momentum"], grad * settings["take"]
        move = state["momentum_buffer"] = _flushed(state["momentum_buffer"] * momentum + fresh)
        move = move * momentum + fresh if settings["nesterov"] else move
        rows, columns = param.shape
        if rows > columns:
            move = _orthogonalized(move.T, settings).T
        else:
            move = _orthogonalized(move, settings)
        if settings["adjust_lr_fn"] == "match_rms_adamw":
            factor = 0.2 * math.sqrt(max(rows, columns))
        else:
            factor = math.sqrt(max(1, rows / max(columns, 1)))
        return param * settings["keep"] - move * (settings["lr"] * factor)


def _orthogonalized(wide: Array, settings: Settings) -> Array:
    """Each iteration takes every singular value s to a s + b s³ + c s⁵, and so towards 1."""
    a, b, c = settings["ns_coefficients"]
    x = wide / rb.maximum(rb.sqrt((wide * wide).sum()), settings["eps"])
    for _ in range(settings["ns_steps"]):
        gram = x @ x.T
        x = x * a + (gram * b + (gram @ gram) * c) @ x
    return x


class RMSprop(Optimizer):
    """Divide the gradient by its running root mean square or, if `centered`, its deviation."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
    ) -> None:
        floats = floats_of(
            lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum
        )
        super().__init__(params, floats | {"centered": centered, "maximize": maximize})

    def initial_state(self, group: ParamGroup) -> dict[str, float]:
        kept = {
            "square_avg": True,
            "momentum_buffer": group.has_momentum,
            "grad_avg": group["centered"],
        }
        return {name: 0 for name, wanted in kept.items() if wanted}

    def coefficients(self, group: Settings, step: Array) -> dict[str, Any]:
        return {"take": 1 - group["alpha"]}

    def update(self, param: Array, grad: Array, state: Arrays, settings: Settings) -> Array:
        grad, keep, take = _decayed(grad, param, settings), settings["alpha"], settings["take"]
        square = state["square_avg"] = _mean_square(state["square_avg"], grad, keep, take)
        if settings["centered"]:
            mean = state["grad_avg"] = _flushed(state["grad_avg"] * keep + grad * take)
            square = rb.maximum(square - mean * mean, 0)  # rounding can take it below zero
        move = grad / (rb.sqrt(square) + settings["eps"])
        if "momentum_buffer" in state:
            move = _flushed(state["momentum_buffer"] * settings["momentum"] + move)
            state["momentum_buffer"] = move
        return param - move * settings["lr"]


class Adagrad(Optimizer):
    """Divide the gradient by the root of the sum of its squares (Duchi and others, 2011)."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        fused: bool | None = None,
    ) -> None:
        floats = floats_of(lr=lr, lr_decay=lr_decay, eps=eps, weight_decay=weight_decay)
        floats |= floats_of(initial_accumulator_value=initial_accumulator_value)
        super().__init__(params, floats | {"maximize": maximize})

    def initial_state(self, group: ParamGroup) -> dict[str, float]:
        return {"sum": group["initial_accumulator_value"]}

    def _goes_by_rows(self, group: ParamGroup) -> bool:
        return type(self).update is Adagrad.update and group.rules_out_decay()

    def coefficients(self, group: Settings, step: Array) -> dict[str, Any]:
        return {"rate": group["lr"] / (1 + (step - 1) * group["lr_decay"])}

    def update(self, param: Array, grad: Array, state: Arrays, settings: Settings) -> Array:
        grad = _decayed(grad, param, settings)
        total = state["sum"] = _flushed_square(state["sum"] + grad * grad)
        return param - grad / (rb.sqrt(total) + settings["eps"]) * settings["rate"]


class Adadelta(Optimizer):
    """Scale the gradient by the ratio of recent moves to recent gradients (Zeiler, 2012)."""

    def __init__(
        self,
        params: Any,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
    ) -> None:
        floats = floats_of(lr=lr, rho=rho, eps=eps, weight_decay=weight_decay)
        super().__init__(params, floats | {"maximize": maximize})

    def initial_state(self, group: ParamGroup) -> dict[str, float]:
        return {"square_avg": 0, "acc_delta": 0}

    def coefficients(self, group: Settings, step: Array) -> dict[str, Any]:
        return {"take": 1 - group["rho"]}

    def update(self, param: Array, grad: Array, state: Arrays, settings: Settings) -> Array:
        grad, keep, take = _decayed(grad, param, settings), settings["rho"], settings["take"]
        square = state["square_avg"] = _mean_square(state["square_avg"], grad, keep, take)
        move = grad * rb.sqrt((state["acc_delta"] + settings["eps"]) / (square + settings["eps"]))
        state["acc_delta"] = _mean_square(state["acc_delta"], move, keep, take)
        return param - move * settings["lr"]


def _several(name: str, numbers: Any, count: int) -> dict[str, Any]:
    if not hasattr(numbers, "__len__") or len(numbers) != count:
        raise SettingError(f"{name} must be {count} numbers, not {numbers!r}")
    return {name: tuple(floats_of(**{name: number})[name] for number in numbers)}


def _betas(betas: Any) -> dict[str, Any]:
    return _several("betas", betas, 2)


def floats_of(**settings: Any) -> dict[str, Any]:
    for name, value in settings.items():
        if isinstance(value, str) or not hasattr(value, "__float__"):
            raise SettingError(f"{name} must be a number, not {value!r}")
    return {name: float(value) for name, value in settings.items()}
