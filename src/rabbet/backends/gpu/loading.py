"""A schedule's kernels, compiled and loaded, as actions that queue them."""

import functools
import hashlib
from collections.abc import Callable

from rabbet.backends.gpu.frame import Frame
from rabbet.backends.gpu.kernel import Job, Kernel, LibraryCall
from rabbet.backends.gpu.launch import Entry, Launch
from rabbet.backends.gpu.printer import COMMON, kernel_text, named_kernel, parameters_of
from rabbet.backends.gpu.runtime import Runtime
from rabbet.backends.protocol import CodeStore
from rabbet.base.sizes import names_in, substitute
from rabbet.passes.places import Storage

Action = Callable[[Frame], None]

_MOST_LAUNCHES = 1024  # that a kernel keeps ready, for as many values of its sizes and counters


def load_kernels(runtime: Runtime, kernels: list[Kernel], store: CodeStore) -> dict[Kernel, Entry]:
    """Those that the device does not have yet are compiled together."""
    names, entries, missing = {}, {}, {}
    for kernel in kernels:
        text = kernel_text(kernel.function, kernel.threads)
        digest = hashlib.blake2b(text.encode(), digest_size=10).hexdigest()
        name = names[kernel] = f"{kernel.function.name}_{digest}"
        if (entry := runtime.entries.get(name)) is not None:
            entries[name] = entry
        else:
            missing[name] = named_kernel(name, kernel.threads, text), parameters_of(kernel.function)
    if missing:
        source = COMMON + "".join(text for text, _ in missing.values())
        signatures = {name: parameters for name, (_, parameters) in missing.items()}
        entries.update(zip(missing, runtime.load(source, signatures, store)))
        runtime.entries.update(entries)
    return {kernel: entries[name] for kernel, name in names.items()}


def actions_of(runtime: Runtime, job: Job, entries: dict[Kernel, Entry]) -> list[Action]:
    actions: list[Action] = []
    written = {storage.located()[0] for storage in job.written}
    for part in job.parts:
        if isinstance(part, LibraryCall):
            actions.append(functools.partial(_call_library, part))
            continue
        pairs = part.stand_ins.items()
        actions += [functools.partial(_copy, copy, root) for root, copy in pairs]
        actions.append(_launcher(runtime, part, entries[part]))
        actions += [functools.partial(_copy, root, copy) for root, copy in pairs if root in written]
    return actions


def _call_library(call: LibraryCall, frame: Frame) -> None:
    call.run([frame.span(place) for place in call.places], frame.sizes)


def _copy(target: Storage, source: Storage, frame: Frame) -> None:
    to, start = frame.span(target.whole()), frame.span(source.whole())
    nbytes = frame.value(source.type.nbytes)
    frame.runtime.copy(to.block, start.block, nbytes, to.offset, start.offset)


def _launcher(runtime: Runtime, kernel: Kernel, entry: Entry) -> Action:
    arguments, blocks, threads = tuple(kernel.arguments), kernel.blocks, kernel.threads
    storages = [x for x in arguments if isinstance(x, Storage)]
    numbers = [blocks, *[x for x in arguments if not isinstance(x, Storage)]]
    names = sorted({name for number in numbers for name in names_in(number)})

    @functools.lru_cache(_MOST_LAUNCHES)
    def checked(*values: int) -> Launch:
        grid, given = substitute((blocks, arguments), dict(zip(names, values)))
        return Launch(runtime.limits, entry, grid, threads, given)

    def launch(frame: Frame) -> None:
        ready = checked(*[frame.sizes[name] for name in names])
        runtime.launch(ready, [frame.blocks[storage] for storage in storages])

    return launch
