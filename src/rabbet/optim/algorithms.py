"""The optimizers. Each update is one elementwise pass, with all scalar work done beforehand.

`foreach` and `fused` are accepted for PyTorch's sake and change nothing.
"""

from collections.abc import Mapping
from typing import Any

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.base.errors import SettingError
from rabbet.optim.groups import ParamGroup
from rabbet.optim.optimizer import Optimizer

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
    # Selecting keeps an infinite weight, such as a fixed mask, from giving NaN without decay.
    decay = settings["weight_decay"]
    return rb.where(decay == 0, grad, grad + param * decay)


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
        floats = _floats(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay)
        super().__init__(params, floats | {"nesterov": nesterov, "maximize": maximize})

    def _check(self, group: ParamGroup) -> None:
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise SettingError("Nesterov momentum needs a momentum above 0 and no dampening")

    def initial_state(self, group: ParamGroup) -> dict[str, float]:
        return {"momentum_buffer": 0} if group.has_momentum else {}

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
        if not hasattr(betas, "__len__") or len(betas) != 2:
            raise SettingError(f"betas must be 2 numbers, not {betas!r}")
        super().__init__(
            params,
            _floats(lr=lr, eps=eps, weight_decay=weight_decay)
            | {"betas": tuple(_floats(betas=beta)["betas"] for beta in betas)}
            | {"amsgrad": amsgrad, "maximize": maximize}
            | {"decoupled_weight_decay": decoupled_weight_decay},
        )

    def initial_state(self, group: ParamGroup) -> dict[str, float]:
        moments: dict[str, float] = {"exp_avg": 0, "exp_avg_sq": 0}
        return moments | {"max_exp_avg_sq": 0} if group["amsgrad"] else moments

    def coefficients(self, group: Settings, step: Array) -> dict[str, Any]:
        first, second = group["betas"]
        # Scaling the rate and eps by this spares each element the correction of its variance.
        unbias = rb.sqrt(_bias_correction(second, step))
        return {
            "takes": (1 - first, 1 - second),
            "rate": group["lr"] * unbias / _bias_correction(first, step),
            "floor": group["eps"] * unbias,
            "keep": 1 - group["lr"] * group["weight_decay"],
        }

    def update(self, param: Array, grad: Array, state: Arrays, settings: Settings) -> Array:
        if settings["decoupled_weight_decay"]:
            param = param * settings["keep"]
        else:
            grad = _decayed(grad, param, settings)
        (first, second), (take, take_square) = settings["betas"], settings["takes"]
        mean = state["exp_avg"] = _flushed(state["exp_avg"] * first + grad * take)
        square = state["exp_avg_sq"] = _mean_square(state["exp_avg_sq"], grad, second, take_square)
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
        floats = _floats(lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum)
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
        floats = _floats(lr=lr, lr_decay=lr_decay, eps=eps, weight_decay=weight_decay)
        floats |= _floats(initial_accumulator_value=initial_accumulator_value)
        super().__init__(params, floats | {"maximize": maximize})

    def initial_state(self, group: ParamGroup) -> dict[str, float]:
        return {"sum": group["initial_accumulator_value"]}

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
        floats = _floats(lr=lr, rho=rho, eps=eps, weight_decay=weight_decay)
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


def _floats(**settings: Any) -> dict[str, Any]:
    for name, value in settings.items():
        if isinstance(value, str) or not hasattr(value, "__float__"):
            raise SettingError(f"{name} must be a number, not {value!r}")
    return {name: float(value) for name, value in settings.items()}
