"""Statements that the back ends have schedules of their own for. Each takes `Operands`."""

import math
from functools import partial

from support.programs.scope import require


def _rank(on):
    require(3 <= len(on.shape) <= 5)
    return len(on.shape) - 2


def _per_axis(on, *options):
    return on.pick([on.pick(options), tuple(on.pick(options) for _ in range(_rank(on)))])


def _padded(on, images):
    widths = [on.pick([0, 1, 1, 2, -1]) for _ in range(2 * on.pick([1, _rank(on), _rank(on) + 1]))]
    return f"F.pad({images}, {widths}, value={on.pick([0, 0, 0, 1])})"


def convolution(on, cast=str):
    rank, channels, pick = _rank(on), on.shape[1], on.pick
    divisors = [n for n in range(1, channels + 1) if channels % n == 0] or [1]
    groups = pick([1, 1, 1, divisors[-1], pick(divisors)])
    inputs = channels // groups
    outputs = pick([inputs, 1, 2, 3] + [inputs, 8, 16, 20, 32, 48] * (groups < 5))
    plain = on.writer.chance(0.4)  # as Winograd's method needs
    size = pick(
        [
            (3,) * rank,
            tuple(pick([1, 1, 2, 3, 4, 5]) for _ in range(rank)),
            (3,) * rank,
            (1,) * rank,
        ]
    )
    padding = 0 if max(size) == 1 and plain else _per_axis(on, 0, 1, 1, 2, 3)
    settings = f"padding={padding}, groups={groups}"
    if not plain:
        settings += f", stride={_per_axis(on, 1, 1, 2, 2, 3)}, dilation={_per_axis(on, 1, 1, 2, 3)}"
    name, shape = "conv", (groups * outputs, inputs, *size)
    if on.writer.chance(0.2):
        name, shape = "conv_transpose", (channels, outputs, *size)
        settings += f", output_padding={_per_axis(on, 0, 0, 1)}"
    last = f"rb.moveaxis({on.of_shape(on.shape[0], *on.shape[2:], channels)}, -1, 1)"
    images = pick([on.a, on.a, f"F.relu({on.a})", last])
    images = _padded(on, images) if on.writer.chance(0.3) else images
    weight = on.of_shape(*shape, terms=inputs * math.prod(size))
    bias = on.of_shape(groups * outputs) if on.writer.chance(0.5) else None
    return f"F.{name}{rank}d({cast(images)}, {cast(weight)}, {bias and cast(bias)}, {settings})"


def _through_bytes(on, x):
    """Of either sign, with the top bit set in some."""
    return f"(({x} > 0) * 201).astype(rb.{on.pick(['int8', 'uint8'])}).astype(rb.int32)"


def convolution_of_bytes(on):
    return f"{convolution(on, partial(_through_bytes, on))} % 7"


def narrow_product(on):
    """Small whole numbers keep either kind exact."""
    operands = on.a, on.weight
    if on.writer.chance(0.3):
        signs = " @ ".join(f"rb.sign({x}).astype(rb.bfloat16)" for x in operands)
        return f"({signs}).astype(rb.float32)"
    return " @ ".join(_through_bytes(on, x) for x in operands) + " % 7"


def pooling(on):
    rank, size = _rank(on), _per_axis(on, 1, 2, 2, 3, 4)
    settings = f"{size}"
    if on.writer.chance(0.5):
        settings += f", {_per_axis(on, 1, 2, 3)}, {_per_axis(on, 0, 0, 1)}, ceil_mode={on.k == 1}"
    return on.pick(
        [
            f"F.max_pool{rank}d({on.a}, {settings})",
            f"F.max_pool{rank}d(F.relu({on.a}), {settings})",
            f"F.max_pool{rank}d({on.a}, {settings}, dilation={_per_axis(on, 1, 2)})",
            f"F.max_pool{rank}d({on.a}, {settings}, return_indices=True)[{on.pick([0, 1])}]",
            f"F.avg_pool{rank}d({on.a}, {settings}{', divisor_override=1' * (rank > 1)})",
            f"F.avg_pool{rank}d({on.a}, {settings}, count_include_pad={on.k0 == 0})",
            f"F.adaptive_{on.pick(['avg', 'max'])}_pool{rank}d({on.a}, {size})",
        ]
    )


def convolution_with_more(on):
    """What the CPU does within a convolution's kernels. Rounding would come between them."""
    require(not on.writer.exact)
    forms = ["F.relu({})", "F.relu({})", "{}", "F.silu({})", "(lambda y: y + rb.tanh(y * 2))({})"]
    text = on.pick(forms).format(convolution(on))
    return on.pick([text, f"F.max_pool{_rank(on)}d({text}, {_per_axis(on, 1, 2, 2, 2, 3)})"])


def on_images(on):
    _rank(on)
    weight = on.of_shape(on.shape[1])
    return on.pick(
        [
            f"F.batch_norm({on.a}, None, None, {weight}, {weight}, training=True)",
            f"F.group_norm({on.a}, {on.k}, {weight})",
            f"F.interpolate({on.a}, scale_factor={on.k})",
        ]
    )


def between_convolutions(on):
    """Work that takes its layout from the convolutions or poolings on either side."""
    rank, (batch, channels, *space) = _rank(on), on.shape

    def layer(images):
        weight = on.of_shape(channels, 1, *(3,) * rank, terms=3**rank)
        depthwise = f"F.conv{rank}d({images}, {weight}, padding=1, groups={channels})"
        return on.pick([depthwise, depthwise, f"F.max_pool{rank}d({images}, 3, 1, 1)"])

    x, axis = layer(on.a), on.pick([0, 1, -1])
    work = [
        _padded(on, x),
        f"{x} + {on.a}",
        f"rb.concat([{x}, {layer(on.a)}], axis={axis})",
        f"rb.flip({x}, axis={axis})[..., {on.k0}::{on.k}]",
        f"{x}.swapaxes(2, -1) * 2",
        f"({x}.reshape({batch}, {channels}, -1) - 1).reshape({on.shape})",
        f"({x}.reshape({batch}, {on.k}, -1, *{space}) + 1).swapaxes(1, 2).reshape({on.shape})",
        f"F.relu6(F.batch_norm({x}, None, None, {on.of_shape(channels)}, training=True))",
        f"F.group_norm({x}, {on.k})",
    ]
    return layer(on.pick(work))


def attention(on):
    *lead, queries, depth = on.shape
    keys, width = on.pick([queries, on.n, on.pick([1, 5, 50, 100])]), on.pick([depth, depth, on.n])
    shared, settings = lead, f"is_causal={on.writer.chance(0.4)}"
    if lead and on.writer.chance(0.3):
        shared = [*lead[:-1], lead[-1] // on.k if lead[-1] % on.k == 0 else 1]
        settings += ", enable_gqa=True"
    table = (*lead, queries, keys)[on.pick([0, -2, -1]) :]
    if on.writer.chance(0.5):
        mask = on.of_shape(*table) if on.writer.chance(0.4) else f"{on.integers(*table)} > {on.k0}"
        settings += f", attn_mask={mask}"
    settings += on.pick(["", "", "", ", scale=0.25", ", dropout_p=0.5"])
    key, value = on.of_shape(*shared, keys, depth), on.of_shape(*shared, keys, width)
    return f"F.scaled_dot_product_attention({on.a}, {key}, {value}, {settings})"


IMAGES = [convolution, convolution, convolution_with_more, pooling, pooling, on_images]
IMAGES += [between_convolutions, between_convolutions, convolution_of_bytes]
