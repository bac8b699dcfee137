"""Copying and pickling many arrays as of one moment, while another thread goes on writing them.

`copy.deepcopy` and `pickle` visit one array at a time, and say neither when they begin nor when
they end. So the first array that they visit takes the values of all that are written with it, and
the others are served from those.
"""

import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rabbet.arrays.claims import locked, values_of
from rabbet.graph.builder import Source, thread, user_line
from rabbet.graph.values import Const, on_host

if TYPE_CHECKING:
    from rabbet.arrays.handle import Handle

_Company = weakref.WeakValueDictionary[int, "Handle"]
# By a handle's id, the handles that change in the same step as it does, itself among them.
_companies: dict[int, _Company] = {}
_pickling = threading.local()


@locked
def written_together(handles: Sequence["Handle"]) -> None:
    """Note that one step changes all of these."""
    known = {id(company): company for h in handles if (company := _companies.get(id(h)))}
    new = [handle for handle in handles if id(handle) not in _companies]
    if len(handles) < 2 or (len(known) == 1 and not new):
        return
    for handle in new:
        weakref.finalize(handle, _companies.pop, id(handle), None).atexit = False
    largest, *others = sorted(known.values(), key=len, reverse=True) or [_Company()]
    for handle in [*new, *(handle for company in others for handle in company.values())]:
        largest[id(handle)], _companies[id(handle)] = handle, largest


class _Moment:
    def __init__(self, line: Source | None = None) -> None:
        self.line = line
        self._unserved: dict[int, tuple[Handle, Any]] = {}

    @locked
    def take(self, handle: "Handle") -> Const | None:
        """No copier visits an array twice, so a second visit begins another moment."""
        if id(handle) not in self._unserved:
            company = list(_companies[id(handle)].values())
            self._unserved.update(zip(map(id, company), zip(company, values_of(company))))
        _, value = self._unserved.pop(id(handle))
        return value if type(value) is Const else None


def _may_change(handle: "Handle") -> bool:
    eager = thread.trace is None and not thread.tapes
    return eager and id(handle) in _companies and threading.active_count() > 1


def value_to_copy(handle: "Handle", memo: dict[int, Any]) -> Const | None:
    """The handle's value as `deepcopy` should see it, or None for the one that it has now."""
    return memo.setdefault(id(_Moment), _Moment()).take(handle) if _may_change(handle) else None


def data_to_pickle(handle: "Handle") -> np.ndarray | None:
    """Likewise for `pickle`. A moment lasts while the pickler keeps what it was given."""
    if not _may_change(handle):
        return None
    moment, line = getattr(_pickling, "moment", lambda: None)(), user_line()
    if moment is None or moment.line != line:
        moment = _Moment(line)
        _pickling.moment = weakref.ref(moment)
    if (value := moment.take(handle)) is None:
        return None
    view = on_host(value.data).view()
    weakref.finalize(view, id, moment).atexit = False  # which only keeps the moment alive
    return view
