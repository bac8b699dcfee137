"""Labels from the host are checked there, and all others on the device."""

import numpy as np
import pytest
from support.devices import normal, on

import rabbet as rb
import rabbet.nn.functional as F
from rabbet.backends.gpu.frame import Frame


@pytest.fixture
def waits(monkeypatch):
    fetch, places = Frame.fetch, []
    monkeypatch.setattr(Frame, "fetch", lambda f, place: places.append(place) or fetch(f, place))
    return places


@pytest.mark.parametrize("named", [False, True], ids=["fixed", "named"])
@pytest.mark.parametrize("host", [True, False], ids=["host", "device"])
def test_a_bad_label_raises_wherever_it_is_and_only_the_devices_make_a_call_wait(
    device, waits, host, named
):
    w = on(device, normal(3, 4))

    def update(x, labels):
        w[...] -= rb.grad(lambda w: F.cross_entropy(x @ w, labels))(w)

    specs = rb.Spec(("n", 3), rb.float32), rb.Spec(("n",), rb.int64)
    step = rb.jit(update).compile(*specs) if named else rb.jit(update)
    place = np.array if host else lambda labels: on(device, np.array(labels))
    for _ in range(3):
        step(normal(2, 3), place([3, -100]))
    assert bool(waits) != host
    before = np.array(w)
    with pytest.raises(IndexError, match="4"):
        step(normal(2, 3), place([0, 4]))
    np.testing.assert_array_equal(w, before)


def test_an_index_that_the_device_computes_is_checked_there(device):
    x = on(device, np.float32([1, 2, 5]))
    with pytest.raises(IndexError, match="index 5"):
        rb.jit(lambda ids: x[x[ids].astype(rb.int32)])(np.array([0, 2]))
