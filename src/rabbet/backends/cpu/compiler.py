"""From a graph, through the passes and a plan, to machine code, a report or a profile."""

import hashlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rabbet.backends.cpu import extensions  # noqa: F401
from rabbet.backends.cpu.codegen.emitter import Emitter, is_hosted, operands_of, takes_epilogue
from rabbet.backends.cpu.codegen.polling import work_of
from rabbet.backends.cpu.convolution.fused import fused_conv, fused_conv_input
from rabbet.backends.cpu.convolution.fusion import fuse_convolutions
from rabbet.backends.cpu.convolution.prepacked import with_packed_filters
from rabbet.backends.cpu.gemm.narrow import cast_matmul, keep_bytes, round_in_packing
from rabbet.backends.cpu.gemm.prepacked import with_packed_b
from rabbet.backends.cpu.runtime import images, native
from rabbet.backends.cpu.runtime.entry import runtime
from rabbet.backends.cpu.runtime.program import Image, Program
from rabbet.backends.cpu.sparse_checks import fuse_sparse_checks
from rabbet.backends.cpu.target import Target
from rabbet.backends.describing import info_of, memory_of
from rabbet.backends.protocol import CodeStore, KernelInfo, NoStore, Report, Weights
from rabbet.base.memory import dense_copy
from rabbet.base.settings import config
from rabbet.graph.interpreter import size_names
from rabbet.graph.nodes import Graph, Primitive
from rabbet.graph.prologues import Kept, split
from rabbet.kernels.evaluate import can_evaluate
from rabbet.passes.norms import fold_norms
from rabbet.passes.pipeline import optimize
from rabbet.passes.prepacking import Packer, prepack
from rabbet.primitives.matmul import matmul
from rabbet.schedule.blocks import Rows, split_scans
from rabbet.schedule.kinds import Capabilities
from rabbet.schedule.plan import plan

_BRIEF = 1 << 18  # work that ends sooner than another thread could take the GIL
_LONGEST_COMMIT = 1 << 32  # work for each thread, about a second, that Ctrl-C may wait for
_PROFILED_RUNS = 15
CAPABILITIES = Capabilities(can_evaluate, operands_of, takes_epilogue=takes_epilogue)


class _Emitted(NamedTuple):
    graph: Graph  # after the passes
    main: Emitter
    prologue: Emitter | None
    kept: list[Kept]


class Compiler:
    def __init__(self, target: Target, threads: int) -> None:
        self.target, self.threads = target, threads

    def _passes(self, weights: Weights) -> dict[str, Callable[[Graph], Graph]]:
        own: dict[str, Callable[[Graph], Graph]] = {}
        own["convolutions"] = partial(fuse_convolutions, target=self.target, weights=weights)
        own["bytes"] = partial(keep_bytes, target=self.target, weights=weights)
        own["rounding"] = partial(round_in_packing, target=self.target)
        own["sparse_checks"] = fuse_sparse_checks
        if not (config.debug or config.guard_pages):  # which look at whole arrays
            size = partial(Rows.block_size, threads=self.threads, cache=self.target.cache_bytes)
            own["blocks"] = lambda graph: split_scans(graph, CAPABILITIES, size)
        if weights:
            own["fold_norms"] = partial(fold_norms, weights=weights)
        if weights and not config.debug:  # NumPy cannot judge what is packed
            filters = partial(with_packed_filters, self.target)
            packers: dict[Primitive, Packer] = {fused_conv: filters, fused_conv_input: filters}
            packers[matmul] = packers[cast_matmul] = partial(with_packed_b, self.target)
            own["prepack"] = lambda graph: prepack(graph, weights, packers, self.threads)
        return own

    def _emit(
        self, graph: Graph, reusable: Mapping[int, int], weights: Weights, timed: bool = False
    ) -> _Emitted:
        names, graph = size_names(graph), optimize(graph, self._passes(weights))
        first, rest, kept = split(graph)
        # Writing late unfuses updates and keeps gradients longer, so only a long program does it.
        for late in (False, True):
            made = plan(rest, reusable, CAPABILITIES, late)
            emitter = Emitter(made, names, self.target, self.threads, timed)
            if emitter.late_work <= _LONGEST_COMMIT * self.threads:
                break
        if first is None:
            return _Emitted(graph, emitter, None, kept)
        made = plan(first, {}, CAPABILITIES)
        prologue = Emitter(made, (), self.target, self.threads, seldom=True)
        return _Emitted(graph, emitter, prologue, kept)

    def text(self, graph: Graph, reusable: Mapping[int, int]) -> str:
        """The program in LLVM's language."""
        return self._text(self._emit(graph, reusable, ()).main)

    def _text(self, emitter: Emitter) -> str:
        return native.new_module(self.target).text({"rabbet_main": emitter.main.function})

    def image(
        self, graph: Graph, reusable: Mapping[int, int], store: CodeStore, weights: Weights = ()
    ) -> Image:
        return self._image(self._emit(graph, reusable, weights), store)

    def _image(self, emitted: _Emitted, store: CodeStore) -> Image:
        _, main, prologue, kept = emitted
        first = _without_code(prologue) if prologue else None
        image = _without_code(main)._replace(prologue=first, kept=kept)
        store = NoStore() if images.storable(image) else store  # The caller stores all of it.
        if prologue and first:
            image = image._replace(prologue=first._replace(code=self._code(prologue, store)))
        return image._replace(code=self._code(main, store))

    def _code(self, emitter: Emitter, store: CodeStore) -> bytes:
        text = self._text(emitter)
        source = hashlib.sha256(text.encode()).hexdigest()
        key = f"cpu {self.target.name} {self.target.features} {native.versions()} {source}"
        if (code := store.get(key)) is None:
            store.put(key, code := native.assemble(text, self.target))
        return code

    def _infos(self, emitter: Emitter) -> list[KernelInfo]:
        return [
            info_of(step, number, "host" if is_hosted(step) else "cpu", flops)
            for number, (step, flops, _) in enumerate(emitter.jobs)
        ]

    def explain(self, graph: Graph, reusable: Mapping[int, int], weights: Weights = ()) -> Report:
        graph, emitter, prologue, kept = self._emit(graph, reusable, weights)
        memory = memory_of(emitter.plan, emitter.nbytes)
        memory += f"\nscratch for each of {self.threads} threads: {emitter.scratch_bytes} bytes"
        if prologue is None:
            return Report(graph, self._infos(emitter), memory)
        memory += f"\nkept between calls: {sum(each.type.nbytes for each in kept)} bytes"
        return Report(graph, self._infos(emitter), memory, self._infos(prologue))

    def profile(
        self,
        graph: Graph,
        reusable: Mapping[int, int],
        inputs: tuple[Any, ...],
        weights: Weights = (),
    ) -> list[tuple[KernelInfo, int, float]]:
        with config.override(guard_pages=False):
            emitted, store = self._emit(graph, reusable, weights, timed=True), NoStore()
            emitter, image = emitted.main, self._image(emitted, store)
            counters = np.zeros((len(emitter.jobs), 2), np.int64)
            extras = [x if isinstance(x, np.ndarray) else counters for x in image.extras]
            image, shared = image._replace(extras=extras), runtime(self.target, store)
            program = Program(image, graph, reusable, self.threads, shared)
        readings = []
        changed = set(reusable.values())
        inputs = tuple(dense_copy(x, x.dtype) if n in changed else x for n, x in enumerate(inputs))
        if first := program.prologue:
            inputs += (*first.run(tuple([inputs[n] for n in first.inputs]), ()),)
        # A program with effects runs once. Any other shows each kernel's best time.
        for _ in range(1 if graph.ordered else _PROFILED_RUNS):
            counters[:] = 0
            program.run(inputs, ())
            readings.append(counters.copy())
        rows = zip(self._infos(emitter), np.min(readings, 0).tolist(), emitter.jobs)
        return [
            (info, runs, nanoseconds / 1e9 / min(abreast, self.threads))
            for info, (runs, nanoseconds), (_, _, abreast) in rows
        ]


def _without_code(emitter: Emitter) -> Image:
    extras: list[Any] = []
    for storage in emitter.arrays:
        if storage.role == "constant":
            extras.append(dense_copy(storage.key.data, storage.type.dtype))
        elif storage.role in ("temporary", "counters"):
            extras.append(storage.type)
    sizes = emitter.nbytes, emitter.scratch_bytes, work_of(emitter.plan.steps) > _BRIEF
    return Image(b"", emitter.names, emitter.handlers, extras, *sizes)
