"""What every back end gives the call path."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from rabbet.graph.builder import Source
from rabbet.graph.nodes import Graph
from rabbet.graph.prologues import Kept

Weights = tuple[int, ...]


class CodeStore(Protocol):
    """Where compiled code outlives the process. A back end's keys cover its target and options."""

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, code: bytes) -> None: ...


class NoStore:
    """For code that is used once."""

    def get(self, key: str) -> None:
        return None

    def put(self, key: str, code: bytes) -> None:
        pass


class KernelInfo(NamedTuple):
    """One kernel of a program, for `rb.explain` and `rb.profile`."""

    name: str
    summary: str  # its operations and types
    place: str  # "cpu", "host" for a call of NumPy, or a device's name
    flops: int  # per run of the kernel
    source: Source | None


class Report(NamedTuple):
    """How a graph would run."""

    graph: Graph  # after the passes
    kernels: list[KernelInfo]
    memory: str  # the plan, as text
    prologue: Sequence[KernelInfo] = ()


class Prologue(NamedTuple):
    """The work on a program's weights alone. `run` takes the data of `inputs`, and no sizes."""

    run: Callable[[tuple[Any, ...], tuple[int, ...]], list[Any]]
    inputs: Sequence[int]
    kept: Sequence[Kept]  # its results


class Program(Protocol):
    """A graph made ready to run.

    `run(inputs, sizes)` takes a tuple with the data of each graph input, and a tuple with the
    value of each name in `size_names`. The caller vouches for the data: a device's Buffers, or
    dense, aligned, native-order NumPy arrays, of exactly the inputs' types. A device's program
    takes NumPy arrays too, for inputs that it does not overwrite. It returns the data
    of each output. Output `o` of `in_place` is input `in_place[o]` itself, overwritten, so that
    input must be one that nothing else can see; every other output is new, and seen by nothing
    else. If `run` raises, no input has changed. Any number of threads may call it at once.

    With a `prologue`, the results of that follow the graph's inputs.
    """

    prologue: Prologue | None
    in_place: Mapping[int, int]
    size_names: tuple[str, ...]
    run: Callable[[tuple[Any, ...], tuple[int, ...]], list[Any]]


class Backend(Protocol):
    """`reusable` maps outputs to inputs of the same dtype and shape that they may overwrite.

    `weights` are inputs that seldom change, so a back end may move work on them to a prologue.
    """

    def compile(
        self, graph: Graph, reusable: Mapping[int, int], store: CodeStore, weights: Weights = ()
    ) -> Program: ...

    def explain(
        self, graph: Graph, reusable: Mapping[int, int], weights: Weights = ()
    ) -> Report: ...

    def profile(
        self,
        graph: Graph,
        reusable: Mapping[int, int],
        inputs: tuple[Any, ...],
        weights: Weights = (),
    ) -> list[tuple[KernelInfo, int, float]]:
        """Each kernel, how often one call runs it, and the seconds that those runs take.

        The graph has no named sizes, and the inputs are left as they are.
        """
