"""A change to anything that a jitted function read takes effect, however the function got there."""

import argparse
import array
import builtins
import collections
import contextlib
import contextvars
import ctypes
import dataclasses
import functools
import importlib
import operator
import os
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from support.watching import assert_quietly_as_eager, cases

import rabbet as rb
from rabbet import nn, optim

CHANGES, case = cases()


def options():
    found = SimpleNamespace(scale=2.0)
    return found, lambda: setattr(found, "scale", 3.0)


@case
def behind_getattr():
    class Config:
        def __init__(self, **values):
            self.values = values

        def __getattr__(self, name):
            return self.values[name]

    config = Config(scale=2.0)
    return lambda x: x * config.scale, lambda: config.values.update(scale=3.0)


@case
def behind_getattribute():
    values = {"scale": 2.0}

    class Config:
        def __getattribute__(self, name):
            return values[name] if name in values else object.__getattribute__(self, name)

    config = Config()
    return lambda x: x * config.scale, lambda: values.update(scale=3.0)


@case
def in_a_dict_with_attributes():
    class Config(dict):
        __getattr__ = dict.__getitem__

    config = Config(model=Config(scale=2.0))
    return lambda x: x * config.model.scale, lambda: config["model"].update(scale=3.0)


@case
def read_by_a_constructor():
    args = argparse.Namespace(scale=2.0)

    class Loss(nn.Module):
        def __init__(self):
            self.scale = args.scale

        def forward(self, x):
            return x * self.scale

    return lambda x: Loss()(x), lambda: setattr(args, "scale", 3.0)


@case
def given_to_an_object_made_inside():
    args, change = options()

    @dataclasses.dataclass
    class Scaler:
        args: object

        def __post_init__(self):
            self.twice = 2 * self.args.scale

    return lambda x: x * Scaler(args).twice, change


@case
def read_by_special_methods():
    args, change = options()

    class Gain:
        def __enter__(self):
            return self

        def __exit__(self, *error):
            pass

        def __float__(self):
            return args.scale

    def f(x):
        with Gain() as gain:
            return x * float(gain)

    return f, change


@case
def read_by_an_operator():
    class Gain:
        __slots__ = ("scale",)

        def __matmul__(self, x):
            return x * self.scale

    gain = Gain()
    gain.scale = 2.0
    return lambda x: gain @ x, lambda: setattr(gain, "scale", 3.0)


@case
def read_by_a_descriptor():
    class Setting:
        value = 2.0

        def __get__(self, instance, owner):
            return self.value

    class Config:
        scale = Setting()

    config = Config()
    return lambda x: x * config.scale, lambda: setattr(vars(Config)["scale"], "value", 3.0)


@case
def behind_a_property_that_gives_an_object():
    args, change = options()

    class Holder:
        @property
        def inner(self):
            return args

    holder = Holder()
    return lambda x: x * holder.inner.scale, change


@case
def read_by_a_generator_inside_an_operation():
    args, change = options()
    return lambda x: rb.stack(list(x * args.scale for _ in range(2))).sum(), change  # noqa: C400


@case
def read_by_an_array_like():
    args, change = options()

    class Table:
        def __array__(self, dtype=None, copy=None):
            return np.full(2, args.scale)

    return lambda x: (x * rb.asarray(Table())).sum(), change


@case
def read_by_a_backward_rule():
    args, change = options()
    same = rb.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, g: (g * args.scale,))
    return rb.grad(same), change


@case
def read_in_a_loop_body():
    args, change = options()
    return lambda x: rb.scan(lambda c, _: (c * args.scale, None), x, rb.ones(2))[0], change


@case
def read_in_a_handler():
    args, change = options()

    def fall_back(x):
        return x * args.scale

    def f(x):
        try:
            return x.reshape(5)
        except ValueError:
            return fall_back(x)

    return f, change


@case
def read_in_another_thread():
    args, change = options()

    def f(x):
        with ThreadPoolExecutor(1) as pool:
            return x * pool.submit(lambda: args.scale).result()

    return f, change


@case
def read_under_a_librarys_decorator():
    args, change = options()

    @contextlib.contextmanager
    def scale():
        yield args.scale

    def f(x):
        with scale() as k:
            return x * k

    return f, change


@case
def read_by_a_function_in_a_librarys_registry():
    args, change = options()
    apply = functools.singledispatch(lambda x: x)
    apply.register(rb.Array, lambda x: x * args.scale)
    return lambda x: apply(x), change


@case
def in_a_module_imported_inside():
    module = sys.modules["rabbet_test_settings"] = types.ModuleType("rabbet_test_settings")
    module.A = module.B = 2.0

    def f(x):
        import rabbet_test_settings
        from rabbet_test_settings import B

        return x * rabbet_test_settings.A + B

    changes = iter("AB")
    return f, lambda: setattr(module, next(changes), 3.0)


@case
def under_a_computed_name():
    args, change = options()
    return lambda x: x * sum(getattr(args, name) for name in ["scale"]), change


@case
def through_vars():
    args, change = options()
    return lambda x: (lambda scale: x * scale)(**vars(args)), change


@case
def through_asdict():
    @dataclasses.dataclass
    class Config:
        scale: float = 2.0

    config = Config()
    return lambda x: x * dataclasses.asdict(config)["scale"], lambda: setattr(config, "scale", 3.0)


@case
def an_attribute_that_was_missing():
    args = SimpleNamespace()
    return lambda x: x * getattr(args, "scale", 2.0), lambda: setattr(args, "scale", 3.0)


@case
def a_key_that_was_missing():
    table = {}
    return lambda x: x * table.get("scale", 2.0), lambda: table.update(scale=3.0)


@case
def an_object_chosen_by_a_condition():
    (args, change), other = options(), SimpleNamespace(scale=1.0, on=True)
    return lambda x: x * (args if other.on else other).scale, change


@case
def an_argument_beside_a_comprehension():
    table = [2.0]
    return lambda x: x * np.dot(table, [k for k in (1.0,) if k]), lambda: table.__setitem__(0, 3.0)


@case
def a_linked_list():
    last, change = options()
    last.next = None
    first = SimpleNamespace(next=SimpleNamespace(next=last))

    def f(x):
        node = first
        while node.next is not None:
            node = node.next
        return x * node.scale

    return f, change


@case
def a_number_that_a_factory_closes_over():
    args, change = options()

    def scaler(k):
        return lambda x: x * k

    return lambda x: scaler(args.scale)(x), change


@case
def a_number_that_only_goes_into_an_array():
    (args, change), total = options(), rb.zeros(())

    def add(array, k):
        array += k

    return lambda x: (add(total, args.scale), total * x)[1], change


@case
def the_keywords_of_a_partial():
    f = functools.partial(lambda x, scale: x * scale, scale=2.0)
    return f, lambda: f.keywords.update(scale=3.0)


@case
def the_arguments_of_a_partial():
    table = {"scale": 2.0}
    return functools.partial(lambda t, x: x * t["scale"], table), lambda: table.update(scale=3.0)


@case
def a_mutable_default():
    table = {"scale": 2.0}
    return lambda x, t=table: x * t["scale"], lambda: table.update(scale=3.0)


@case
def defaults_replaced():
    def f(x, scale=2.0):
        return x * scale

    return f, lambda: setattr(f, "__defaults__", (3.0,))


@case
def code_replaced():
    def f(x):
        return x * 2

    return f, lambda: setattr(f, "__code__", (lambda x: x * 3).__code__)


@case
def a_method_replaced():
    class Net(nn.Module):
        def forward(self, x):
            return x * 2

    return Net(), lambda: setattr(Net, "forward", lambda self, x: x * 3)


@case
def a_builtin_hidden():
    namespace = {}
    return eval("lambda x: x * abs(-2)", namespace), lambda: namespace.update(abs=lambda n: 3)


@case
def a_functions_attribute():
    def f(x):
        return x * f.scale

    f.scale = 2.0
    return f, lambda: setattr(f, "scale", 3.0)


@case
def a_dicts_bound_method():
    table = {"scale": 2.0}
    get = table.get
    return lambda x: x * get("scale"), lambda: table.update(scale=3.0)


@case
def a_large_table_that_the_trace_caches():
    get = functools.lru_cache(lambda: (np.ones(3), np.ones(5000)))
    return lambda x: (x * get()[1]).sum(), lambda: get()[1].fill(2)


@case
def a_cache_that_is_cleared_and_filled_again():
    args, change = options()
    get = functools.lru_cache(lambda: args.scale)
    get()
    return lambda x: x * get(), lambda: (change(), get.cache_clear(), get())


@case
def a_function_added_to_a_librarys_registry():
    scale = functools.singledispatch(lambda _: 2.0)
    return lambda x: x * scale(1), lambda: scale.register(int, lambda _: 3.0)


@case
def namespaces_that_are_compared():
    (args, change), (other, _) = options(), options()
    return lambda x: x * (1 + (args == other)), change


@case
def a_namespace_looked_for_in_a_list():
    (args, change), (other, _) = options(), options()
    seen = [args]
    return lambda x: x * (1 + (other in seen)), change


@case
def a_namespace_turned_into_text():
    args, change = options()
    return lambda x: x * f"{args}".count("2"), change


@case
def through_attrgetter():
    (args, change), get = options(), operator.attrgetter("scale")
    return lambda x: x * get(args), change


@case
def through_getattr_given_to_a_library():
    args, change = options()
    outer = SimpleNamespace(inner=args)
    return lambda x: x * functools.reduce(getattr, ["inner", "scale"], outer), change


@case
def in_a_module_imported_by_name():
    module = sys.modules["rabbet_test_named"] = types.ModuleType("rabbet_test_named")
    module.scale = 2.0

    def f(x):
        return x * importlib.import_module("rabbet_test_named").scale

    return f, lambda: setattr(module, "scale", 3.0)


@case
def a_class_attribute_of_an_object_made_inside():
    class Config:
        scale = 2.0

    return lambda x: x * Config().scale, lambda: setattr(Config, "scale", 3.0)


@case
def a_class_attribute_through_super():
    class Base:
        scale = 2.0

    class Gain(Base):
        scale = 1.0

        def __call__(self, x):
            return x * super().scale

    return Gain(), lambda: setattr(Base, "scale", 3.0)


@case
def a_dicts_own_method_through_super():
    class Config(dict):
        def get(self, name):
            return super().get(name.lower())

    config = Config(scale=2.0)
    return lambda x: x * config.get("Scale"), lambda: config.update(scale=3.0)


@case
def an_attribute_through_super():
    class Config:
        def __getattribute__(self, name):
            return super().__getattribute__(name.lower())

    config = Config()
    config.scale = 2.0
    return lambda x: x * config.Scale, lambda: setattr(config, "scale", 3.0)


@case
def an_inherited_method_overridden():
    class Base(nn.Module):
        def forward(self, x):
            return x * 2

    class Net(Base):
        pass

    return Net(), lambda: setattr(Net, "forward", lambda self, x: x * 3)


@case
def self_given_to_a_library():
    @dataclasses.dataclass
    class Config:
        scale: float = 2.0

        def total(self):
            return sum(rb.tree.leaves(self))

    config = Config()
    return lambda x: x * config.total(), lambda: setattr(config, "scale", 3.0)


@case
def a_result_that_is_dropped_unless_it_raises():
    table = {"scale": 2.0}

    def look_up():
        return table["scale"]

    def f(x):
        try:
            look_up()
        except KeyError:
            return x * 5
        return x

    return f, table.clear


@case
def a_value_that_is_only_asserted_on():
    args, change = options()

    def check():
        assert args.scale < 3

    def f(x):
        try:
            check()
        except AssertionError:
            return x * 5
        return x

    return f, change


@case
def a_named_tuple_as_a_dict():
    args, change = options()
    pair = collections.namedtuple("Pair", "args")(args)
    return lambda x: x * pair._asdict()["args"].scale, change


@case
def a_weak_proxy():
    class Config:
        scale = 2.0

    config = Config()
    proxy = weakref.proxy(config)
    return lambda x: x * proxy.scale, lambda: setattr(config, "scale", 3.0)


@case
def an_event():
    event = threading.Event()
    return lambda x: x * (1 + event.is_set()), event.set


@case
def a_c_value():
    scale = ctypes.c_double(2.0)
    return lambda x: x * scale.value, lambda: setattr(scale, "value", 3.0)


@case
def the_mask_of_an_array():
    data = np.ma.array([1.0, 2.0], mask=[False, False])
    return lambda x: x * data.sum(), lambda: data.__setitem__(0, np.ma.masked)


@case
def a_record_of_an_array():
    data = np.zeros(2, [("scale", float)])
    row = data[0]
    return lambda x: x * row["scale"], lambda: data["scale"].fill(3)


@case
def a_polynomial():
    line = np.polynomial.Polynomial([1.0, 2.0])
    return lambda x: x * line(2.0), lambda: line.coef.fill(3)


@case
def a_dataclass_that_a_library_takes_apart():
    config = dataclasses.make_dataclass("Config", ["scale"])(2.0)
    return lambda x: x * sum(rb.tree.leaves(config)), lambda: setattr(config, "scale", 3.0)


@case
def a_class_pattern():
    args, change = options()

    def f(x):
        match args:
            case SimpleNamespace(scale=scale):
                return x * scale

    return f, change


@case
def given_to_a_library_function_with_the_name_of_ones_own():
    args, change = options()

    def log():
        pass

    return lambda x: (log(), x * np.log(args.scale))[1], change


@case
def given_as_self():
    class Gain:
        def __init__(self, scale):
            self.scale = scale

        def get(self):
            return self.scale

        def value(self):
            return self.get()

    holder = SimpleNamespace(gain=Gain(2.0))
    return lambda x: x * Gain.value(holder.gain), lambda: setattr(holder, "gain", Gain(3.0))


@case
def a_weak_reference():
    class Config:
        scale = 2.0

    config = Config()
    reference = weakref.ref(config)
    return lambda x: x * reference().scale, lambda: setattr(config, "scale", 3.0)


@case
def a_context_variable():
    variable = contextvars.ContextVar("scale", default=2.0)
    return lambda x: x * variable.get(), lambda: variable.set(3.0)


@case
def a_thread_local():
    local = threading.local()
    local.scale = 2.0
    return lambda x: x * local.scale, lambda: setattr(local, "scale", 3.0)


@case
def a_long_list():
    items = [1.0] * 5000
    return lambda x: x * sum(items), lambda: items.__setitem__(4000, 3.0)


@case
def a_large_array_that_numpy_reads():
    data = np.zeros((100, 100))
    return lambda x: x * data.sum(), lambda: data.__setitem__((50, 50), 1)


@case
def a_large_strided_array():
    data = np.zeros(10_000)
    view = data[::2]
    return lambda x: (x * view).sum(), lambda: data.fill(1)


@case
def a_large_array_of_a_module():
    class Net(nn.Module):
        def forward(self, x):
            return (x * self.table).sum()

    net = Net()
    net.table = np.zeros(10_000)
    return net, lambda: net.table.fill(1)


@case
def an_optimizers_state():
    w = nn.Parameter(0.0)
    sgd = optim.SGD([w], lr=1.0, momentum=0.5)

    def step(g):
        sgd.step([g.astype(rb.float32)])
        return w * 1

    return step, lambda: sgd.state[w].update(momentum_buffer=rb.zeros((), rb.float32))


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect(name):
    wanted = assert_quietly_as_eager(CHANGES[name], most_traces=2)
    assert wanted[0] != wanted[-1]


def with_backward_rule(g):
    same = rb.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, cotangent: (g(cotangent),))
    return same


CALLERS = {
    "vmap": lambda g, x: rb.vmap(g)(x[None])[0],
    "jvp": lambda g, x: rb.jvp(g, (x,), (x,))[1],
    "checkpoint": lambda g, x: rb.grad(rb.checkpoint(g))(x),
    "cond": lambda g, x: rb.cond(x > 0, g, lambda x: x, x),
    "while_loop": lambda g, x: rb.while_loop(lambda x: x < 2, g, x),
    "tree.map": lambda g, x: rb.tree.map(g, [x])[0],
    "a rule in vjp": lambda g, x: rb.vjp(with_backward_rule(g), x)[1](x)[0],
    "a rule in vmap": lambda g, x: rb.grad(lambda x: rb.vmap(with_backward_rule(g))(x[None])[0])(x),
    "a rule in scan": lambda g, x: rb.grad(
        lambda x: rb.scan(lambda c, _: (with_backward_rule(g)(c), None), x, rb.ones(1))[0]
    )(x),
}


@pytest.mark.parametrize("name", CALLERS)
def test_a_function_that_rabbet_calls_is_watched(name):
    def program():
        args, change = options()
        return lambda x: CALLERS[name](lambda x: x * args.scale, x), change

    wanted = assert_quietly_as_eager(program, most_traces=2)
    assert wanted[0] != wanted[-1]


@pytest.mark.parametrize("maxsize", [None, 32])
@pytest.mark.parametrize(
    "make, read, change",
    [
        (lambda: SimpleNamespace(k=2), lambda kept: kept.k, lambda kept: setattr(kept, "k", 3)),
        (lambda: {"k": 2}, lambda kept: kept["k"], lambda kept: kept.update(k=3)),
        (lambda: np.ones(5000), lambda kept: kept.sum(), lambda kept: kept.fill(3)),
    ],
)
@pytest.mark.parametrize("filled", [0, 20])
def test_what_an_lru_cache_keeps_is_watched(maxsize, make, read, change, filled):
    def program():
        get = functools.lru_cache(maxsize)(lambda n: make())
        for n in range(filled):
            get(n)
        return lambda x: x * read(get(0)), lambda: change(get(0))

    wanted = assert_quietly_as_eager(program, most_traces=2 if filled else 3)
    assert wanted[0] != wanted[-1]


def test_a_name_put_among_the_builtins_is_watched(monkeypatch):
    f = rb.jit(lambda x: x * RABBET_TEST_SCALE)  # noqa: F821
    for scale in (2, 3):
        monkeypatch.setattr(builtins, "RABBET_TEST_SCALE", scale, raising=False)
        assert f(1.0) == scale


def test_a_default_is_watched_in_another_thread():
    def program():
        data = np.ones(3)

        def total(data=data):
            return data.sum()

        def f(x):
            with ThreadPoolExecutor(1) as pool:
                return x * pool.submit(total).result()

        return f, lambda: data.fill(2)

    assert_quietly_as_eager(program, most_traces=2)


@pytest.mark.parametrize(
    "wrap",
    [
        types.MappingProxyType,
        collections.ChainMap,
    ],
)
def test_a_dict_is_watched_through_a_librarys_wrapper(wrap):
    def program():
        table = collections.OrderedDict(scale=2.0)
        wrapper = wrap(table)
        return lambda x: x * wrapper["scale"], lambda: table.update(scale=3.0)

    assert_quietly_as_eager(program, most_traces=2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray([2]),
        lambda: array.array("d", [2]),
        lambda: collections.UserList([2]),
        lambda: collections.deque([2]),
        lambda: collections.defaultdict(int),
        lambda: np.array([2], object),
    ],
)
def test_the_items_of_any_sequence_are_watched(make):
    def program():
        items = make()
        return lambda x: x * items[0], lambda: items.__setitem__(0, 3)

    assert_quietly_as_eager(program, most_traces=3)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x * int(os.environ["RB_TEST_SCALE"]),
        lambda x: x * int(os.environ.get("RB_TEST_SCALE", "1")),
        lambda x: x * int(os.getenv("RB_TEST_SCALE")),
    ],
)
def test_an_environment_variable_is_watched_and_the_others_are_not(f, monkeypatch):
    f = rb.jit(f)
    for n, scale in enumerate([2, 2, 3]):
        monkeypatch.setenv("RB_TEST_SCALE", str(scale))
        monkeypatch.setenv("RB_TEST_OTHER", str(n))
        assert f(1.0) == scale
    assert f.cache_info().misses == 2


def test_a_module_that_the_trace_is_first_to_import_is_watched(tmp_path, monkeypatch):
    source = "NAMES = []\ndef add(): NAMES.append(len(NAMES))\nadd()\nSCALE = 2.0\n"
    (tmp_path / "rabbet_test_late.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    @rb.jit
    def f(x):
        import rabbet_test_late

        return x * rabbet_test_late.SCALE

    assert f(1.0) == f(1.0) == 2
    sys.modules.pop("rabbet_test_late").SCALE = 3.0
    sys.modules["rabbet_test_late"] = types.SimpleNamespace(SCALE=3.0)
    assert f(1.0) == 3 and f.cache_info().misses == 2
    del sys.modules["rabbet_test_late"]


def test_what_the_function_does_not_read_causes_no_trace():
    data, table = np.zeros((1000, 8)), {"scale": 2.0, "epoch": 0}

    class Trainer:
        scale, epoch = 2.0, 0

        def step(self, x):
            print(self.epoch)
            return x * self.scale * table["scale"] * len(data) / data.shape[1]

        def never_called(self):
            return self.epoch

    trainer = Trainer()
    step = rb.jit(trainer.step)
    for n in range(3):
        trainer.epoch = table["epoch"] = data[0] = n
        assert step(1.0) == 500
    assert step.cache_info().misses == 1
