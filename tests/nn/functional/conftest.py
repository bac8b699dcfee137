import pytest

import rabbet as rb


@pytest.fixture
def references():
    """Programs run through the primitives' references, and not through kernels."""
    with rb.config.override(backend="interpreter"):
        yield
