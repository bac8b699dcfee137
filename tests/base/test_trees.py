import collections
import dataclasses

import pytest

import rabbet as rb

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Checked:
    size: int

    def __post_init__(self):
        assert self.size > 0


def tree(a, b, c, d, e):
    table = collections.defaultdict(list, {2: c, "k": collections.OrderedDict(z=d)})
    return {"z": [a, None, ()], "a": Point(b, table), "m": Checked(e)}


def test_leaves_come_in_order_and_rebuild_containers_of_the_same_kinds():
    leaves, structure = rb.tree.flatten(tree(1, "text", {3}, 4, 5))
    assert leaves == ["text", {3}, 4, 5, 1]
    assert repr(rb.tree.unflatten(structure, range(5, 10))) == repr(tree(9, 5, 6, 7, 8))
    assert hash(structure) == hash(rb.tree.flatten(tree(*range(5)))[1])
    paths = ["['z'][0]", "['a'].x", "['a'].y[2]", "['a'].y['k']['z']", "['m'].size"]
    assert list(structure.paths()) == paths


def test_equal_dicts_give_their_leaves_in_one_order_which_is_that_of_jax():
    first, second = {"w": 3, "b": {"y": 2, "x": 1}}, {"b": {"x": 1, "y": 2}, "w": 3}
    assert rb.tree.leaves(first) == rb.tree.leaves(second) == [1, 2, 3]
    assert repr(rb.tree.unflatten(rb.tree.flatten(first)[1], rb.tree.leaves(second))) == repr(first)
    numbers = iter([1, 2, 3])
    assert repr(rb.tree.map(lambda _: next(numbers), first)) == repr(first)
    assert rb.tree.leaves(collections.OrderedDict(first)) == [3, 1, 2]


def test_map_matches_dicts_by_key_and_stops_at_what_is_called_a_leaf():
    assert rb.tree.map(max, {"a": 1, "b": 5}, {"b": 2, "a": 3}) == {"a": 3, "b": 5}
    assert rb.tree.map(len, [(1, 2), ()], is_leaf=lambda x: type(x) is tuple) == [2, 0]


def test_a_modules_gradient_matches_the_module_and_dicts_by_name():
    model = rb.nn.Linear(2, 1)
    grads = rb.grad(lambda m: m(rb.ones((3, 2))).sum())(model)
    assert rb.tree.map(rb.subtract, model, grads).bias == model.bias - 3
    assert rb.tree.map(rb.subtract, model.state_dict(), grads)["bias"] == model.bias - 3
    assert rb.tree.map(rb.multiply, grads, {"bias": 2, "weight": 0})["bias"] == 6
    with pytest.raises(rb.ShapeError, match="is expected"):
        rb.tree.map(rb.multiply, grads, {"bias": 2})


def test_a_dataclass_is_rebuilt_without_running_its_checks():
    assert rb.tree.map(lambda size: -size, Checked(1)).size == -1


def test_a_mismatch_is_named():
    with pytest.raises(rb.ShapeError, match=r"\['a'\] is list\(\*\) where list\(\*, \*\)"):
        rb.tree.map(max, {"a": [1, 2]}, {"a": [1]})
    with pytest.raises(rb.ShapeError, match="2 leaves, but 3"):
        rb.tree.unflatten(rb.tree.flatten((1, 2))[1], [1, 2, 3])


def test_a_tree_that_contains_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(rb.ShapeError, match="contain itself"):
        rb.tree.leaves(loop)
