"""Reading files: what is refused and how, where weights may lie, and damaged copies."""

import os
import random
import tracemalloc

import numpy as np
import onnx
import pytest
from support.mutation import mutants
from support.onnx_models import (
    assert_agrees,
    attending,
    classifier,
    load,
    looping,
    normal,
    parsed,
    reshaping,
)

import rabbet as rb
from rabbet import nn


@pytest.fixture
def path(tmp_path):
    (tmp_path / "folder").mkdir()
    return tmp_path / "folder" / "model.onnx"


def saved(proto, path):
    path.write_bytes(proto.SerializeToString())
    return path


def with_external_weight(path, **entries):
    proto = parsed("g (float[4] x) => (float[4] y) { y = Add (x, w) }", w=normal(4))
    tensor = proto.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return saved(proto, path)


@pytest.mark.parametrize("external", [False, True])
def test_weights_are_read_from_the_file_or_from_beside_it(path, external):
    onnx.save(classifier(), path, save_as_external_data=external, size_threshold=0)
    assert_agrees(load(path), classifier(), normal(2, 24))


def test_loading_holds_one_copy_of_the_weights(path):
    saved(parsed("g (float[n] x) => (float[n] y) { y = Add (x, w) }", w=normal(2**20)), path)
    tracemalloc.start()
    try:
        model = load(path)
        assert tracemalloc.get_traced_memory()[1] < 1.2 * model.w.nbytes
    finally:
        tracemalloc.stop()


def test_external_weights_come_only_from_the_models_folder(path):
    outside = path.parent.parent / "outside.bin"
    outside.write_bytes(bytes(16))
    (path.parent / "link.bin").symlink_to(outside)
    (path.parent / "up").symlink_to(outside.parent)
    for location in outside, "../outside.bin", "link.bin", "up/outside.bin", "a\0b":
        with pytest.raises(rb.FormatError, match=r"model.onnx: the tensor 'w'.* outside the model"):
            load(with_external_weight(path, location=location))
    with pytest.raises(rb.FormatError, match="must be loaded by its path"):
        load(onnx.load(path, load_external_data=False))


def test_a_model_and_its_weights_may_both_be_links_into_one_store(path):
    store = path.parent.parent
    (store / "weights").write_bytes(normal(4).tobytes())
    (path.parent / "model.data").symlink_to(store / "weights")
    path.symlink_to(with_external_weight(store / "model", location="model.data"))
    assert np.array_equal(load(path).w, normal(4))


def test_external_weights_that_are_absent_short_or_no_file_are_refused(path):
    (path.parent / "w.bin").write_bytes(bytes(20))
    os.mkfifo(path.parent / "pipe")
    for entries, words in [
        ({"location": "none.bin"}, "No such file"),
        ({"location": "pipe"}, "not a file"),
        ({"location": "w.bin", "offset": 8}, "truncated"),
        ({"location": "w.bin", "offset": -4}, "not a count"),
        ({"location": "w.bin", "length": 20}, "takes 16 bytes, but it has 20"),
    ]:
        with pytest.raises(rb.FormatError, match=words):
            load(with_external_weight(path, **entries))


@pytest.mark.parametrize("name", ["fc.weight", "fc.bias"])
def test_a_header_that_claims_more_than_the_file_holds_allocates_nothing(path, name):
    proto = classifier()
    next(tensor for tensor in proto.graph.initializer if tensor.name == name).dims.append(2**40)
    with pytest.raises(rb.FormatError, match=f"model.onnx: the tensor '{name}'"):
        load(saved(proto, path))


def test_a_small_file_cannot_be_made_into_many_weights(path):
    (path.parent / "w.bin").write_bytes(bytes(16))
    proto = onnx.load(with_external_weight(path, location="w.bin"), load_external_data=False)
    for number in range(50):
        proto.graph.initializer.append(proto.graph.initializer[0])
        proto.graph.initializer[-1].name = f"w{number}"
    with pytest.raises(rb.FormatError, match="many times over"):
        load(saved(proto, path))


def test_all_that_is_missing_is_listed_in_one_error(path):
    text = """g (float[2] x, string[1] words, bool c) => (float[2] y, string[1] same) {
        [first] a = Frobnicate (x)
        [second] b = local.Unheard (a)
        [third] d = Cast <to = 17> (x)
        y = If (c) <then_branch = t () => (float[2] u) { [inner] u = Frobnicate (b) },
                    else_branch = e () => (float[2] v) { v = Cast <to = 1> (d) }>
        same = Identity (words)
    }"""
    with pytest.raises(NotImplementedError) as caught:
        load(saved(parsed(text, 19), path))
    assert isinstance(caught.value, rb.RabbetError)
    assert str(caught.value).splitlines() == [
        f"{path}: Rabbet lacks:",
        "  the operator Frobnicate of opset 19, at the node 'first' (Frobnicate), "
        "the node 'inner' (Frobnicate)",
        "  the operator local.Unheard, at the node 'second' (local.Unheard)",
        "  the type FLOAT8E4M3FN, at the node 'third' (Cast)",
        "  the type STRING, at the input 'words', the output 'same'",
    ]


def test_a_sound_table_of_strings_is_lacking_and_not_inconsistent(path):
    proto = parsed("g (string[2] x) => (int64[2] y) { y = ai.onnx.ml.LabelEncoder (x) }")
    proto.opset_import.add(domain="ai.onnx.ml", version=4)
    table = {"keys": np.array(["a", "b"], object), "values": np.arange(2, dtype=np.int64)}
    for name, entries in table.items():
        tensor = onnx.numpy_helper.from_array(entries)
        proto.graph.node[0].attribute.append(onnx.helper.make_attribute(f"{name}_tensor", tensor))
    onnx.checker.check_model(proto, full_check=True)
    with pytest.raises(NotImplementedError, match="the type STRING"):
        load(saved(proto, path))


@pytest.mark.parametrize(
    "node",
    ["y = Add (x, absent)", "y = Add (x, k)", "y = MatMul (x, w)", "y = Relu <by = 1> (x)"],
)
def test_an_inconsistent_node_is_named(path, node):
    proto = parsed(f"g (float[2] x) => (float[?] y) {{ [culprit] {node} }}", k=[1], w=normal(3, 3))
    with pytest.raises(rb.FormatError, match=r"model.onnx: it is not consistent: .*culprit"):
        load(saved(proto, path))


def test_a_truncated_empty_or_foreign_file_is_refused(path):
    whole = classifier().SerializeToString()
    for data, words in (whole[:999], "truncated"), (b"", "no graph"), (b"<html>", "not an ONNX"):
        path.write_bytes(data)
        with pytest.raises(rb.FormatError, match=f"model.onnx: .*{words}"):
            load(path)


def test_functions_that_never_end_or_would_fill_memory_are_refused():
    head = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    main = "g (float[2] x) => (float[2] y) { y = local.F0 (x) }"
    doubling = "F{} (a) => (c) {{ b = local.F{} (a) c = local.F{} (b) }}"
    with pytest.raises(rb.FormatError, match="calls itself"):
        load(parsed(main + head + doubling.format(0, 0, 0)))
    chain = [doubling.format(n, n + 1, n + 1) for n in range(35)] + [
        "F35 (a) => (b) { b = Neg (a) }"
    ]
    with pytest.raises(rb.FormatError, match="expands to"):
        load(parsed(head.join([main, *chain])))


def _seeds():
    ones = [normal(1, 2, 3, 4)] * 3
    return [
        (classifier(), [normal(2, 24)]),
        (looping(), [normal(2, 4), np.int64(2)]),
        (reshaping(), [normal(2, 3, 6)]),
        (attending("m = Where (seen, s, lowest)"), [*ones, np.ones((1, 1, 1, 3), bool)]),
    ]


def _edited(proto, count):
    """Copies that still parse, with a name, an operator or a number changed."""
    rng = random.Random(0)
    for _ in range(count):
        copy = onnx.ModelProto.FromString(proto.SerializeToString())
        nodes = list(copy.graph.node)
        node, other = rng.choice(nodes), rng.choice(nodes)
        tensors = [t for t in copy.graph.initializer if t.data_type == onnx.TensorProto.INT64]
        number = rng.choice([-(2**63), -5, -1, 0, 1, 2, 7, 2**63 - 1])
        match rng.randrange(6):
            case 0:
                node.op_type = other.op_type
            case 1:
                node.input[rng.randrange(len(node.input))] = rng.choice(["", *other.input])
            case 2 if tensors:
                rng.choice(tensors).raw_data = np.int64(number).tobytes()
            case 3 if node.attribute:
                rng.choice(node.attribute).i = number
            case 4:
                copy.opset_import[0].version = rng.randrange(1, 30)
            case _:
                node.output.append(rng.choice(["", "extra"]))
        yield copy.SerializeToString()


@pytest.mark.parametrize("count", [60, pytest.param(5000, marks=pytest.mark.full)])
def test_a_damaged_file_ends_in_a_model_or_an_error_that_names_it(path, count):
    outcomes = set()
    for proto, inputs in _seeds():
        for data in (*mutants(proto.SerializeToString(), count), *_edited(proto, count // 2)):
            path.write_bytes(data)
            try:
                model = load(path)
                assert isinstance(model, nn.Module)
                rb.eval_shape(model, *inputs)  # Damage may well make a loop that never ends.
                outcomes.add("model")
            except rb.RabbetError as error:
                assert str(error).startswith(f"{path}:")
                outcomes.add(type(error).__name__)
    assert outcomes >= {"model", "FormatError", "Unsupported"}
