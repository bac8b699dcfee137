import numpy as np

from rabbet.base.memory import owns_memory, recycled

SHAPE, BYTE = (300_007,), np.dtype(np.uint8)


def test_a_dropped_result_gives_its_memory_to_the_next():
    address = recycled(SHAPE, BYTE).ctypes.data
    again = recycled(SHAPE, BYTE)
    assert again.ctypes.data == address
    assert owns_memory(again)


def test_memory_that_a_view_can_still_see_is_not_recycled():
    view = recycled(SHAPE, BYTE)[5:]
    exported = memoryview(recycled(SHAPE, BYTE))
    fresh = recycled(SHAPE, BYTE)
    assert not np.shares_memory(view, fresh)
    assert not np.shares_memory(np.asarray(exported), fresh)
