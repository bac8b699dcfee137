"""`explain` and `profile`: what a function compiles to, and where its time goes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rabbet.arrays.claims import at_standstill
from rabbet.arrays.handle import Handle, peek
from rabbet.backends import backend_for
from rabbet.backends.protocol import KernelInfo, Report
from rabbet.base.errors import DTypeError
from rabbet.graph.builder import level
from rabbet.graph.interpreter import build, replay_quietly
from rabbet.graph.printer import format_graph
from rabbet.jit.drawing import as_dot
from rabbet.jit.function import Bound, Compiled, Jitted, jit
from rabbet.jit.operands import dense, foreign_value
from rabbet.jit.placement import device_of, move
from rabbet.jit.signature import Arguments, Form, Verbatim
from rabbet.jit.size_limits import after_size_check
from rabbet.jit.staging import Staged, stage


class KernelTime(NamedTuple):
    """One row of a profile. `seconds` and `flops` cover all of one call's runs of the kernel."""

    name: str
    summary: str
    place: str
    runs: int
    seconds: float
    flops: int
    source: str

    @property
    def gflops(self) -> float:
        """The rate, in GFLOP/s."""
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0


class Profile(list[KernelTime]):
    """The kernels of one call, the slowest first. It prints as a table."""

    @property
    def seconds(self) -> float:
        """The time of all the kernels together."""
        return sum(row.seconds for row in self)

    def __repr__(self) -> str:
        total = self.seconds
        rows = [
            (
                f"{row.seconds * 1e6:,.1f}",
                f"{row.seconds / total if total else 0:.0%}",
                f"{row.gflops:.1f}" if row.flops else "-",
                str(row.runs),
                row.name,
                row.place,
                row.source,
                row.summary,
            )
            for row in self
        ]
        header = ("time (us)", "share", "GFLOP/s", "runs", "kernel", "on", "line", "computes")
        return f"{_table(header, rows, 4)}\n{total * 1e6:,.1f} us in {len(self)} kernels"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], numeric: int) -> str:
    """Aligned columns, of which the first `numeric` hold numbers."""
    widths = [max(map(len, column)) for column in zip(header, *rows)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if n < numeric else cell.ljust(width)
            for n, (cell, width) in enumerate(zip(row, widths))
        ).rstrip()
        for row in (header, *rows)
    )


def _staged(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Staged, Arguments]:
    """A trace of its own, so that the function's cache and counts stay as they are."""
    if isinstance(function, Bound):
        function, args = function.__func__, (function.__self__, *args)
    if isinstance(function, Compiled):
        if not args and not kwargs:
            args, kwargs = function._template.args, function._template.kwargs
        function = function._jitted
    if not callable(function):
        raise DTypeError(f"a function must come first, not a {type(function).__name__}")
    jitted: Jitted = function if isinstance(function, Jitted) else jit(function)
    arguments = jitted._arguments(args, kwargs)
    while True:
        staged = stage(jitted._cache.function, arguments, arguments.keys(), jitted._cache.name)
        if not (entangled := staged.entangled(arguments)):
            return staged, arguments
        arguments.make_static(entangled)


def explain(fun: Callable[..., Any], /, *args: Any, format: str = "text", **kwargs: Any) -> str:
    """How `jit(fun)` would run: the graph before and after the passes, the kernels, the memory.

    Arguments may be Specs. `format="dot"` gives Graphviz source. Nothing is run or changed.
    """
    if format not in ("text", "dot", "graphviz"):
        raise ValueError(f"explain: format must be 'text' or 'dot', not {format!r}")
    staged, arguments = _staged(fun, args, kwargs)
    with level(None):
        report = backend_for(staged.device).explain(
            after_size_check(staged.graph), staged.reusable(), staged.weights
        )
    inputs = [arguments.path(n) for n in staged.leaves]
    inputs += [f"captured {type(handle).__name__}" for handle in staged.captured]
    for i in staged.donated:
        inputs[i] += ", donated"
    for i in staged.writes.values():
        inputs[i] += ", written"
    if format == "text":
        return Verbatim(_as_text(staged, report, inputs))
    graphs = {"Before the passes": staged.graph, "After the passes": report.graph}
    notes = {"Kernels": _kernel_table(report.kernels), **_prologue(report)}
    notes["Memory plan"] = report.memory
    return Verbatim(as_dot(graphs, inputs, notes))


def _prologue(report: Report) -> dict[str, str]:
    title = f"Kernels that run only after a weight has changed ({len(report.prologue)})"
    return {title: _kernel_table(report.prologue)} if report.prologue else {}


def _kernel_table(kernels: Sequence[KernelInfo]) -> str:
    rows = [
        (f"{kernel.flops:,}", kernel.name, kernel.place, str(kernel.source or ""), kernel.summary)
        for kernel in kernels
    ]
    return _table(("FLOP", "kernel", "on", "line", "computes"), rows, 1)


def _as_text(staged: Staged, report: Report, inputs: list[str]) -> str:
    before, after = staged.graph, report.graph
    listed = [f"%{i}: {var.type}  {inputs[i]}" for i, var in enumerate(before.inputs)]
    sections = {
        f"Inputs, on {staged.device}": "\n".join(listed) or "none",
        f"Graph before the passes ({len(before.nodes)} nodes)": format_graph(before, True),
        f"Graph after the passes ({len(after.nodes)} nodes)": format_graph(after, True),
        f"Kernels ({len(report.kernels)})": _kernel_table(report.kernels),
        **_prologue(report),
        "Memory plan": report.memory,
    }
    return "\n\n".join(f"== {title} ==\n{text}" for title, text in sections.items())


def profile(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Time each kernel of `jit(fun)` on these arguments, with its GFLOP/s and the user's line.

    State is not written, nothing is donated, and `rb.debug` calls are left out.
    """
    staged, arguments = _staged(fun, args, kwargs)
    if Form.SPEC in arguments.forms:
        raise DTypeError("profile runs the function, so it needs arrays and not Specs")
    with level(None):
        given = [arguments.leaves[n] for n in staged.leaves] + list(staged.captured)
        values: list[Any] = at_standstill(
            lambda: [peek(x) if isinstance(x, Handle) else foreign_value(x) for x in given]
        )
        arrays = [dense(value.data) for value in values]
        inputs = [x if device_of(x) == staged.device else move(x, staged.device) for x in arrays]
        graph = build(lambda *xs: replay_quietly(staged.graph, xs), [x.type for x in staged.slots])
        backend = backend_for(staged.device)
        timed = backend.profile(graph, staged.reusable(), tuple(inputs), staged.weights)
    rows = [
        KernelTime(k.name, k.summary, k.place, runs, seconds, k.flops * runs, str(k.source or ""))
        for k, runs, seconds in timed
    ]
    return Profile(sorted(rows, key=lambda row: -row.seconds))
