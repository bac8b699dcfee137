"""A schedule's kernels, compiled and loaded, as actions that queue them."""

import functools
import hashlib
from collections.abc import Callable
from typing import NamedTuple

from rabbet.backends.gpu.frame import Frame
from rabbet.backends.gpu.kernel import Job, Kernel, LibraryCall
from rabbet.backends.gpu.launch import Entry, Launch
from rabbet.backends.gpu.printer import COMMON, kernel_text, named_kernel, parameters_of
from rabbet.backends.gpu.runtime import Runtime
from rabbet.backends.protocol import CodeStore
from rabbet.base.sizes import names_in, substitute
from rabbet.schedule.buffers import Storage

_MOST_LAUNCHES = 1024  # that a kernel keeps ready, for as many values of its sizes and counters


class Action(NamedTuple):
    """Work for the device's queue, and each storage that it uses, with whether it writes there."""

    queue: Callable[[Frame], None]
    uses: dict[Storage, bool]
    library: str | None = None  # whose calls share a workspace, and so run one at a time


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
            uses = {view.storage: view.storage in job.written for view in part.views}
            actions.append(Action(functools.partial(_call_library, part), uses, part.library))
            continue
        pairs = part.stand_ins.items()
        actions += [_copying(copy, root) for root, copy in pairs]
        uses = {storage: storage in job.written for storage in part.storages}
        actions.append(Action(_launcher(runtime, part, entries[part]), uses))
        actions += [_copying(root, copy) for root, copy in pairs if root in written]
    return actions


def _call_library(call: LibraryCall, frame: Frame) -> None:
    call.run([frame.span(view) for view in call.views], frame.sizes)


def _copying(target: Storage, source: Storage) -> Action:
    def copy(frame: Frame) -> None:
        to, start = frame.span(target.whole()), frame.span(source.whole())
        nbytes = frame.value(source.type.nbytes)
        frame.runtime.copy(to.block, start.block, nbytes, to.offset, start.offset)

    return Action(copy, {target: True, source: False})


def _launcher(runtime: Runtime, kernel: Kernel, entry: Entry) -> Callable[[Frame], None]:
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
