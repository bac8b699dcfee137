"""A convolution as its kernels see it: the source pixels and the taps behind each result."""

from collections.abc import Sequence
from typing import NamedTuple

from rabbet.backends.cpu.gemm.formats import Format
from rabbet.backends.cpu.target import Target
from rabbet.base.dtypes import DType
from rabbet.base.sizes import Dim, Shape, at_most, ceil_div, product
from rabbet.primitives.windows import Window

FEW_CHANNELS = 8  # fewer leave most of a vector empty
_MOST_SPANNED = 16  # dilation
Taps = tuple[tuple[int, int], ...]  # each tap's number, and its offset in the patch


class Axis(NamedTuple):
    """One spatial axis.

    A dilated axis is dealt into `lattices` interleaved ones, each an undilated image of its own.
    Pixel j of lattice l's patch is the source's pixel `l + low + j * step`. With P phases, result
    `q * P + p` reads the taps of `phases[p]`, from pixel `q * stride` of the patch. Only the
    transpose of a strided convolution has several phases.
    """

    phases: tuple[Taps, ...]
    low: int
    stride: int = 1
    step: int = 1
    lattices: int = 1

    @property
    def size(self) -> int:
        return sum(map(len, self.phases))

    @property
    def plain(self) -> bool:
        """Whether consecutive results read consecutive runs of the patch."""
        offsets = [offset for _, offset in self.phases[0]]
        return self.stride == len(self.phases) == 1 and max(offsets) == len(offsets) - 1

    def extent(self, results: int) -> int:
        """The length of the patch behind so many results."""
        last = max(offset for taps in self.phases for _, offset in taps)
        return (results // len(self.phases) - 1) * self.stride + last + 1


def compact(channels: Dim, window: Window) -> bool:
    """Whether a patch is small even without lattices."""
    return at_most(channels, FEW_CHANNELS - 1) and max(window.dilation) <= _MOST_SPANNED


def _axis(taps: range, stride: int, dilation: int, before: int, skips: bool) -> Axis:
    if skips and stride == 1 and len(taps) > 1:
        return Axis((tuple(zip(taps, range(len(taps)))),), -before, 1, dilation, dilation)
    if skips and len(taps) == 1:
        return Axis((((0, 0),),), -before, step=stride)
    return Axis((tuple((tap, n * dilation) for n, tap in enumerate(taps)),), -before, stride)


def forward_axes(window: Window, skips: Sequence[bool]) -> tuple[Axis, ...]:
    """On an axis that `skips`, a patch may leave out pixels that lie between those it needs."""
    return tuple(map(_axis, map(range, window.size), *window[1:4], skips))


def transposed_axes(window: Window, space: Shape) -> tuple[Axis, ...]:
    axes = []
    for size, stride, dilation, before, length in zip(*window[:4], space):
        if isinstance(length, int):
            # A longer stride has the same one window, and only more phases.
            stride = min(stride, length + before)
        if stride == 1:
            padding = (size - 1) * dilation - before
            axes.append(_axis(range(size)[::-1], 1, dilation, padding, True))
            continue
        phases: list[list[tuple[int, int]]] = [[] for _ in range(stride)]
        low = -(((size - 1) * dilation - before) // stride)
        for tap in range(size):
            behind, phase = divmod(tap * dilation - before, stride)
            phases[phase].append((tap, -behind - low))
        axes.append(Axis(tuple(map(tuple, phases)), low))
    return tuple(axes)


class Problem(NamedTuple):
    """What a plan depends on. Named sizes are guessed, and the kernels serve any value.

    With a dot-product instruction, some consecutive input channels share a lane, and count as one.
    In the filters' gradient, which sums over pixels, it is consecutive images that do.
    """

    target: Target
    format: Format
    axes: tuple[Axis, ...]
    shape: tuple[int, ...]  # of the results: images times lattices, then one lattice's space
    unit: tuple[int, ...]  # what a box's space must be a multiple of
    groups: int
    inputs: int  # channels of a group
    outputs: int
    # Small groups lie side by side in a vector. They count as one, with all the outputs.
    depthwise: bool
    planar_source: bool  # it has its channels before its space
    planar_results: bool
    prepacked: bool = False  # the filters are packed ahead of the calls
    lane_images: int = 1
    lane_channels: int = 1

    def narrowed(self, format: Format, gradient: bool) -> "Problem":
        images, channels = (format.terms, 1) if gradient else (1, format.terms)
        return self._replace(
            target=format.for_tiles(self.target),
            format=format,
            shape=(ceil_div(self.shape[0], images), *self.shape[1:]),
            inputs=ceil_div(self.inputs, channels),
            lane_images=images,
            lane_channels=channels,
        )

    @property
    def dtype(self) -> DType:
        return self.format.sums

    @property
    def planar(self) -> bool:
        """Whether the patch too has its channels before its space."""
        return self.planar_source and self.inputs < FEW_CHANNELS and not self.depthwise

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.dtype)

    @property
    def taps(self) -> int:
        return product(axis.size for axis in self.axes)
