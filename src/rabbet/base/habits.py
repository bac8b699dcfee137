"""PyTorch's names that Rabbet leaves out on purpose, and the errors that give its own spellings."""

from typing import Any

_STEP = "`grads = rb.grad(loss_of)(model)`, then `optimizer.step(grads)`"
_NOTHING_ADDS_UP = f"not needed, since each call gives new gradients: {_STEP}"
_NOTHING_RECORDS = "not needed, since nothing is recorded outside `rb.grad`"
_DTYPES = {"half": "float16", "bfloat16": "bfloat16", "float": "float32", "double": "float64"}
_WHOLE = {"long": "int64", "int": "int32", "bool": "bool"}
# Methods in PyTorch, and here only functions of the same name.
_OF_ONE = "abs ceil cos exp expm1 floor isfinite isinf isnan log log1p log2 reciprocal sign sin"
_OF_ONE += " sqrt square tan tanh tril triu diag nan_to_num"

# What belongs to an array `x`, a `model`, an `optimizer` or `torch` itself. An entry that is
# nothing but code means the same, which the tests check. `F` is rabbet.nn.functional.
SPELLINGS = {
    # Shapes
    "x.view(*shape)": "`x.reshape(*shape)`",
    "x.view_as(y)": "`x.reshape(y.shape)`",
    "x.reshape_as(y)": "`x.reshape(y.shape)`",
    "x.unsqueeze(dim)": "`rb.expand_dims(x, dim)`",
    "x.permute(*dims)": "`x.transpose(*dims)`",
    "x.t()": "`x.T`",
    "x.expand(*shape)": "`rb.broadcast_to(x, shape)`, with each size in place of -1",
    "x.expand_as(y)": "`rb.broadcast_to(x, y.shape)`",
    "x.unflatten(dim, sizes)": "`x.reshape(shape)`, with the whole shape",
    "x.flip(dims)": "`rb.flip(x, dims)`",
    "x.roll(n, dim)": "`rb.roll(x, n, dim)`",
    "x.chunk(n, dim)": "`rb.split(x, n, dim)`",
    "x.split(size, dim)": "`rb.split(x, range(size, x.shape[dim], size), dim)`",
    "x.unbind(dim)": "`rb.unstack(x, dim)`",
    "x.repeat_interleave(n, dim)": "`x.repeat(n, dim)`",
    "x.contiguous()": "not needed, since every operation takes any layout",
    "x.dim()": "`x.ndim`",
    "x.numel()": "`x.size`",
    "torch.cat([x, y], dim)": "`rb.concat([x, y], dim)`",
    # Choosing
    "x.masked_fill(mask, value)": "`rb.where(mask, value, x)`",
    "x.masked_fill_(mask, value)": "the assignment `x[mask] = value`",
    "x.masked_select(mask)": "`x[mask]`",
    "x.gather(dim, index)": "`rb.take_along_axis(x, index, dim)`",
    "x.index_select(dim, places)": "`rb.take(x, places, dim)`",
    "x.narrow(dim, start, n)": "a slice, such as `x[:, start : start + n]`",
    "x.scatter(dim, index, y)": "`x.at[rows, index].set(y)`, with an index for each axis",
    "x.scatter_(dim, index, y)": "`x[rows, index] = y`, with an index for each axis",
    "x.scatter_add(dim, index, y)": "`x.at[rows, index].add(y)`, with an index for each axis",
    "x.index_add(0, places, y)": "`x.at[places].add(y)`",
    "x.topk(n, dim)": "`rb.top_k(x, n, dim)`",
    # Arithmetic
    **{f"x.{name}()": f"`rb.{name}(x)`" for name in _OF_ONE.split()},
    "x.add(y)": "`x + y`",
    "x.sub(y)": "`x - y`",
    "x.mul(y)": "`x * y`",
    "x.div(y)": "`x / y`",
    "x.pow(n)": "`x ** n`",
    "x.neg()": "`-x`",
    "x.rsqrt()": "`1 / rb.sqrt(x)`",
    "x.eq(y)": "`x == y`",
    "x.ne(y)": "`x != y`",
    "x.clamp(low, high)": "`x.clip(low, high)`",
    "x.clamp_min(low)": "`x.clip(low)`",
    "x.matmul(y)": "`x @ y`",
    "x.mm(y)": "`x @ y`",
    "x.bmm(y)": "`x @ y`, for stacks of matrices too",
    "x.inverse()": "`rb.linalg.inv(x)`",
    "x.norm()": "`rb.linalg.norm(x)`",
    "x.cholesky_solve(y)": "`rb.linalg.cholesky_solve(y, x)`",
    "x.logsumexp(dim)": "`rb.special.logsumexp(x, dim)`",
    "x.erf()": "`rb.special.erf(x)`",
    "x.lgamma()": "`rb.special.gammaln(x)`",
    "x.relu()": "`F.relu(x)`",
    "x.sigmoid()": "`F.sigmoid(x)`",
    "x.softmax(dim)": "`F.softmax(x, dim)`",
    "x.log_softmax(dim)": "`F.log_softmax(x, dim)`",
    # Writing
    "x.add_(y)": "the assignment `x += y`",
    "x.sub_(y)": "the assignment `x -= y`",
    "x.mul_(y)": "the assignment `x *= y`",
    "x.div_(y)": "the assignment `x /= y`",
    "x.clamp_(low, high)": "the assignment `x[...] = x.clip(low, high)`",
    "x.copy_(y)": "the assignment `x[...] = y`",
    "x.fill_(value)": "the assignment `x[...] = value`",
    "x.zero_()": "the assignment `x[...] = 0`",
    "x.normal_()": "`nn.init.normal_(x)`, for a parameter too",
    "x.uniform_()": "`nn.init.uniform_(x)`, for a parameter too",
    "x.data": "`x` itself, which `x[...] = y` changes",
    # Making and converting
    "x.clone()": "`x.copy()`",
    "x.numpy()": "`np.asarray(x)`",
    "x.to(target)": "`x.astype(dtype)` or `x.to_device(device)`",
    "x.type_as(y)": "`x.astype(y.dtype)`",
    **{f"x.{name}()": f"`x.astype(rb.{dtype})`" for name, dtype in (_DTYPES | _WHOLE).items()},
    "x.cpu()": '`x.to_device("cpu")`',
    "x.cuda()": '`x.to_device("cuda")`, which takes any name in `rb.devices()`',
    "x.new_zeros(shape)": "`rb.zeros(shape, x.dtype, device=x.device)`",
    "x.new_ones(shape)": "`rb.ones(shape, x.dtype, device=x.device)`",
    "torch.tensor(data)": "`rb.array(data)`, which makes float64 of Python's floats",
    "torch.as_tensor(data)": "`rb.asarray(data)`",
    "torch.from_numpy(data)": "`rb.asarray(data)`",
    "torch.Tensor": "the class `rb.Array`",
    "torch.device(name)": 'the name itself, such as "cuda"',
    "torch.cuda": "`rb.devices()`, to list the devices",
    **{
        f"torch.{name}": f"`rb.{dtype}`"
        for name, dtype in (_DTYPES | _WHOLE).items()
        if name != dtype
    },
    # Drawing
    "torch.manual_seed(n)": "`rb.random.seed(n)`, for the shared stream",
    "torch.rand(shape)": "the draw `rb.random.random(shape, rb.float32)`",
    "torch.rand_like(x)": "the draw `rb.random.random(x.shape, x.dtype)`",
    "torch.randn(shape)": "the draw `rb.random.standard_normal(shape, rb.float32)`",
    "torch.randn_like(x)": "the draw `rb.random.standard_normal(x.shape, x.dtype)`",
    "torch.randint(low, high, shape)": "the draw `rb.random.integers(low, high, shape)`",
    "torch.randperm(n)": "the draw `rb.random.permutation(n)`",
    "x.bernoulli()": "the draw `rb.random.random(x.shape) < x`",
    "x.multinomial(1)": "the draw `rb.random.categorical(rb.log(x))[..., None]`",
    # Gradients
    "x.backward()": _STEP,
    "x.grad": "what `rb.grad(function)(x)` returns",
    "x.requires_grad": "only for an `nn.Parameter`; `rb.grad` differentiates by any argument",
    "x.requires_grad_()": "not needed, since `rb.grad` differentiates by any argument",
    "x.detach()": "`rb.stop_gradient(x)`",
    "torch.autograd": "`rb.grad`, `rb.vjp` and `rb.custom_vjp`",
    "torch.no_grad()": _NOTHING_RECORDS,
    "torch.inference_mode()": _NOTHING_RECORDS,
    "model.zero_grad()": _NOTHING_ADDS_UP,
    "optimizer.zero_grad()": _NOTHING_ADDS_UP,
    "model.register_full_backward_hook(hook)": "a gradient rule, from `rb.custom_vjp`",
    # Models
    "torch.compile(model)": "`rb.jit`, best of the whole training step",
    "model.compile()": "`rb.jit`, best of the whole training step",
    "torch.autocast(device, dtype)": "`model.autocast(dtype)`, once",
    **{f"model.{name}()": f"`model.to(dtype=rb.{dtype})`" for name, dtype in _DTYPES.items()},
    "model.cpu()": '`model.to("cpu")`',
    "model.cuda()": '`model.to("cuda")`, which takes any name in `rb.devices()`',
}
_BY_NAME = {theirs.partition("(")[0]: theirs for theirs in SPELLINGS}


def advice(owner: str, name: str) -> str:
    """What to add to the error for a missing attribute of "x", "model", "optimizer" or "torch"."""
    theirs = _BY_NAME.get(f"{owner}.{name}")
    if theirs is None and owner == "torch":  # whose functions are also methods
        theirs = _BY_NAME.get(f"x.{name}")
    return f". PyTorch's `{theirs}` is here {SPELLINGS[theirs]}" if theirs else ""


class LeftOut:
    """A class's attribute that only explains its absence.

    A `__getattr__` could do that too, but slows every attribute that an array does have. A subclass
    may still have the name, from another base or in its objects' dicts.
    """

    def __init__(self, owner: type, name: str) -> None:
        self.owner, self.name = owner, name

    def _missing(self, kind: type) -> AttributeError:
        text = f"{kind.__name__!r} object has no attribute {self.name!r}"
        return AttributeError(text + advice("x", self.name))

    def __get__(self, thing: Any, kind: type) -> Any:
        if self.name in getattr(thing, "__dict__", ()):
            return vars(thing)[self.name]
        rest: Any = super(self.owner, kind if thing is None else thing)
        if hasattr(rest, self.name):
            return getattr(rest, self.name)
        raise self._missing(kind)

    def __set__(self, thing: Any, value: Any) -> None:
        if not hasattr(thing, "__dict__"):
            raise self._missing(type(thing))
        vars(thing)[self.name] = value

    def __delete__(self, thing: Any) -> None:
        if self.name not in getattr(thing, "__dict__", ()):
            raise self._missing(type(thing))
        del vars(thing)[self.name]


def explain_absences(array: type) -> None:
    """Give the class of arrays a `LeftOut` for each of the tensors' names."""
    for entry in _BY_NAME:
        owner, _, name = entry.partition(".")
        if owner == "x":
            setattr(array, name, LeftOut(array, name))


def is_left_out(array: object, name: str) -> bool:
    return f"x.{name}" in _BY_NAME and not hasattr(array, name)
