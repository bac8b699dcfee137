import pytest
from support.children import in_child

import rabbet as rb


def compile_with_little_room():
    import resource
    from pathlib import Path

    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + 60 * 2**20, limits[1]))
    try:
        rb.jit(rb.negative)(rb.ones(9))
    except rb.AllocationError as error:
        resource.setrlimit(resource.RLIMIT_AS, limits)
        return str(error), float(rb.jit(rb.negative)(rb.ones(9))[0])


@pytest.mark.unix
def test_no_address_space_for_llvm_is_called_that_and_can_be_mended():
    message, result = in_child(compile_with_little_room)
    assert "address space" in message
    assert "ulimit -v" in message
    assert result == -1
