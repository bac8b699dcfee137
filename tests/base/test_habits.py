import copy
import pickle
import re

import numpy as np
import pytest
import torch
from support.modes import sample

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn, optim
from rabbet.base.habits import SPELLINGS

NUMBERS = {"dim": 1, "dims": (1, 0), "n": 2, "size": 3, "shape": (2, 8), "value": 7}
NUMBERS |= {"low": -0.5, "high": 0.5}
ARRAYS = {"x": sample((4, 4), "float32"), "y": np.tril(sample((4, 4), "float32", 1))}
ARRAYS |= {
    "mask": ARRAYS["y"] > 0,
    "index": np.argsort(ARRAYS["x"]),
    "places": np.array([3, 0, 3, 1]),
}


def names(library):
    model = library.nn.Linear(2, 2)
    made = {"model": model, "optimizer": library.optim.SGD(model.parameters(), lr=0.1)}
    made |= {name: library.asarray(data.copy()) for name, data in ARRAYS.items()}
    modules = {"torch": library, "rb": rb, "F": F, "nn": nn, "np": np}
    return NUMBERS | made | modules | {"data": ARRAYS["x"]}


def test_each_name_is_pytorchs_and_its_absence_gives_our_spelling():
    theirs, ours = names(torch), names(rb)
    for entry, spelling in SPELLINGS.items():
        owner, name = entry.partition("(")[0].split(".")
        assert hasattr(theirs[owner], name) and not hasattr(ours[owner], name), entry
        with pytest.raises(AttributeError, match=f"{name!r}.*{re.escape(spelling)}"):
            getattr(ours[owner], name)


def test_each_spelling_names_only_what_exists():
    ours = names(rb)
    for spelling in SPELLINGS.values():
        for path in re.findall(r"\b(?:rb|F|nn|x|model|optimizer)(?:\.\w+)+", spelling):
            eval(path, ours)


def plain(result):
    if isinstance(result, tuple | list):
        return [plain(part) for part in result]
    result = getattr(result, "weight", result)
    dtype = str(getattr(result, "dtype", result)).removeprefix("torch.")
    return dtype, getattr(result, "shape", ())[:]


@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_a_spelling_that_is_only_code_gives_pytorchs_result():
    for entry, spelling in SPELLINGS.items():
        if code := re.fullmatch(r"`([^`]*)`", spelling):
            ours, theirs = eval(code[1], names(rb)), eval(entry, names(torch))
            assert plain(ours) == plain(theirs), entry
            for a, b in zip(*[x if isinstance(x, tuple | list) else [x] for x in (ours, theirs)]):
                if isinstance(a, rb.Array):
                    np.testing.assert_allclose(a.tolist(), b.tolist(), 1e-3, 1e-6, err_msg=entry)


def test_a_function_that_pytorch_also_has_as_a_method_is_explained():
    with pytest.raises(AttributeError, match=r"'topk'.*rb\.top_k"):
        _ = rb.topk
    with pytest.raises(AttributeError, match=r"'nonsense'$"):
        _ = rb.nonsense


def test_assigning_to_a_parameters_data_is_explained():
    with pytest.raises(AttributeError, match=r"x\[\.\.\.\] = y"):
        nn.Parameter([1.0]).data = rb.zeros(1)


def test_arrays_do_not_list_what_they_lack_and_keep_pythons_quick_look_up():
    assert "view" not in dir(rb.zeros(1)) and "sum" in dir(rb.zeros(1))
    assert not hasattr(rb.Array, "view") and not hasattr(rb.Array, "__getattr__")


class Viewing:
    def view(self):
        return "mine"


class Annotated(rb.Array, Viewing):
    pass


def test_a_users_class_may_have_these_names():
    x = Annotated([1.0])
    x.grad = 2
    assert x.view() == "mine" and "grad" in dir(x)
    assert copy.copy(x).grad == pickle.loads(pickle.dumps(x)).grad == 2
    del x.grad
    assert not hasattr(x, "grad")

    class Failing(nn.Module):
        @property
        def cuda(self):
            return self.missing

    with pytest.raises(AttributeError, match="'missing'"):
        _ = Failing().cuda
    assert not hasattr(optim.SGD(nn.Linear(1, 1).parameters(), lr=1), "zero_grad")


def test_jit_treats_such_a_name_of_a_users_array_as_any_other():
    x = Annotated([1.0])
    x.grad = 2
    scaled = rb.jit(lambda: x * x.grad)
    assert scaled().item() == 2
    x.grad = 3
    assert scaled().item() == 3
