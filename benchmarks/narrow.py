"""What narrow products gain over Rabbet's own float32: bfloat16 training steps, and 8-bit layers.

    python benchmarks/narrow.py [bfloat16] [int8]

A figure is the best time of each, in turns. `RABBET_FEATURES=none` shows a processor without the
instructions.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn, optim
from rabbet.backends.cpu.target import selected_target, thread_count

_SECONDS, _ROUNDS = 0.25, 4


def dense(width: int) -> nn.Module:
    hidden = [each for _ in range(3) for each in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(width, 10))


def transformer(width: int) -> nn.Module:
    return nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, batch_first=True)


def convnet(width: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in ((1, width), (width, 2 * width), (2 * width, 4 * width)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(36 * width, 10))


def bottleneck(width: int) -> nn.Module:
    sizes = [(3, 4 * width, 3, 2), (4 * width, width, 1, 1), (width, width, 3, 2)]
    layers: list[nn.Module] = []
    for inputs, outputs, size, stride in [*sizes, (width, 4 * width, 1, 1)]:
        convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1))


# A model, its width and its input's shape.
STEPS = [
    (dense, 512, (256, 512)),
    (dense, 1024, (256, 1024)),
    (dense, 1024, (1024, 1024)),
    (transformer, 256, (8, 128, 256)),
    (transformer, 768, (4, 256, 768)),
    (convnet, 32, (128, 1, 28, 28)),
    (bottleneck, 128, (16, 3, 56, 56)),
]
# (rows, inputs, outputs)
MATMULS = [(m, 768, 3072) for m in (1, 8, 128, 2048)] + [(128, 3072, 768), (4096, 128, 128)]
# (batch, channels in, channels out, side, kernel, stride)
CONVOLUTIONS = [(1, 64, 64, 56, 3, 1), (8, 256, 256, 14, 3, 1), (8, 128, 256, 28, 3, 2)]
CONVOLUTIONS += [(8, 512, 128, 28, 1, 1), (8, 3, 64, 224, 7, 2)]


def training_step(model: nn.Module, dtype: Any) -> Callable[[Any], Any]:
    model.autocast(dtype)
    adam = optim.AdamW(model.parameters(), 1e-5)

    def step(x: Any) -> Any:
        loss, grads = rb.value_and_grad(lambda m: rb.square(m(x).astype(rb.float32)).mean())(model)
        adam.step(grads)
        return loss

    return step


def layers(product: Callable[[Any, Any], Any], *shapes: tuple[int, ...]) -> list[Any]:
    """A layer and its input: in float32, and of unsigned by signed bytes with scaled results."""
    rng = np.random.default_rng(0)
    x = rb.asarray(rng.integers(0, 256, shapes[0], np.uint8))
    w = rb.asarray(rng.integers(-128, 128, shapes[1], np.int8))
    wide = w.astype(rb.float32)

    def quantised(x: Any) -> Any:
        return product(x.astype(rb.int32), w.astype(rb.int32)).astype(rb.float32) * 0.01

    return [(lambda x: product(x, wide), x.astype(rb.float32)), (quantised, x)]


def channels_last(stride: int) -> Callable[[Any, Any], Any]:
    def convolve(x: Any, w: Any) -> Any:
        return rb.moveaxis(
            F.conv2d(rb.moveaxis(x, -1, 1), w, None, stride, w.shape[-1] // 2), 1, -1
        )

    return convolve


def compare(name: str, pairs: list[Any]) -> None:
    calls, best = [(rb.jit(function), x) for function, x in pairs], [np.inf, np.inf]
    for _ in range(_ROUNDS):
        for n, (function, x) in enumerate(calls):
            function(x)
            end = time.perf_counter() + _SECONDS
            while (start := time.perf_counter()) < end:
                function(x)
                best[n] = min(best[n], time.perf_counter() - start)
    wide, narrow = (1e3 * seconds for seconds in best)
    print(f"{name:<42}{wide:>9.3f} ms{narrow:>9.3f} ms{wide / narrow:>7.2f}x", flush=True)


def main() -> None:
    wanted, target = sys.argv[1:] or ["bfloat16", "int8"], selected_target()
    if unknown := set(wanted) - {"bfloat16", "int8"}:
        sys.exit(f"Give bfloat16, int8 or both, not {', '.join(sorted(unknown))}.")
    print(f"{target.name} with {target.features or 'no features'}, {thread_count()} threads")
    if "bfloat16" in wanted:
        print(f"{'training step':<42}{'float32':>12}{'bfloat16':>12}")
        for make, width, shape in STEPS:
            x = rb.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))
            steps = [(training_step(make(width), dtype), x) for dtype in (None, rb.bfloat16)]
            compare(f"{make.__name__} {shape}", steps)
    if "int8" in wanted:
        print(f"{'layer':<42}{'float32':>12}{'int8':>12}")
        for m, k, n in MATMULS:
            compare(f"matmul {m, k, n}", layers(rb.matmul, (m, k), (k, n)))
        for case in CONVOLUTIONS:
            batch, inputs, outputs, side, size, stride = case
            shapes = (batch, side, side, inputs), (outputs, inputs, size, size)
            compare(f"convolution {case}", layers(channels_last(stride), *shapes))


if __name__ == "__main__":
    main()
