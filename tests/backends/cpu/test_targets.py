"""Every target compiles a training step for every system, whether or not it can run here."""

import functools
import re

import numpy as np
import pytest
from support.children import in_child

import rabbet as rb
import rabbet.nn.functional as F
from rabbet.backends.cpu import backend
from rabbet.backends.cpu.runtime import entry, native, symbols
from rabbet.backends.cpu.target import TARGETS, host_targets, with_caches_of
from rabbet.base import system
from rabbet.base.system import macos, windows
from rabbet.kernels.builder import Builder

MULTIPLY_ADDS = {"avx512": r"vfmadd\w+ .*%zmm", "avx2": r"vfmadd\w+ .*%ymm", "neon": r"fmla\s+v\d"}


def loss(weights, images, labels):
    h = F.max_pool2d(F.relu(F.conv2d(images, weights[0], padding=1)), 2).reshape(4, 36, 16)
    h = F.scaled_dot_product_attention(h, h, h, is_causal=True)
    h = rb.scan(lambda c, x: (rb.tanh(c @ weights[1] + x), None), h[:, 0], h.swapaxes(0, 1))[0]
    return F.cross_entropy(F.gelu(h).astype(rb.float16), labels)


@functools.cache
def step_for(target):
    texts, usual = [], backend.Cpu.explain

    def explain(self, graph, reusable, weights):
        texts.append(backend.Cpu(target, 2).compiler().text(graph, reusable))
        return usual(self, graph, reusable, weights)

    weights = [rb.zeros(shape, dtype=rb.float32) for shape in [(16, 16, 3, 3), (16, 16)]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend.Cpu, "explain", explain)
        rb.explain(rb.grad(loss), weights, np.zeros((4, 16, 12, 12), np.float32), np.arange(4))
    return texts[0]


@pytest.mark.parametrize("name", TARGETS)
def test_a_step_compiles_to_the_vector_instructions_of_each_target(name):
    target = TARGETS[name]
    assembly = native.assemble(step_for(target), target, readable=True).replace("\t", " ")
    assert re.search(MULTIPLY_ADDS[name], assembly)
    assert ("%zmm" in assembly) == (name == "avx512")
    assert not re.search(r"\b(exp|log|tanh|erf|fma)f?\b", assembly), "it calls the C library"


@pytest.mark.parametrize("name", TARGETS)
def test_the_thread_pool_compiles_for_each_target(name):
    target = TARGETS[name]
    text = entry.shared_text(target)
    assert re.search(r"\b(pause|isb)\b", native.assemble(text, target, readable=True))


ON_APPLE = TARGETS["neon"]._replace(abi=macos.ABI)
ON_WINDOWS = {name: TARGETS[name]._replace(abi=windows.ABI) for name in ("avx2", "neon")}
KERNEL32 = {"QueryPerformanceCounter", "QueryPerformanceFrequency", "SwitchToThread"}


@pytest.mark.parametrize(
    ("target", "calls"),
    [(ON_APPLE, {"clock_gettime", "sched_yield"}), *[(t, KERNEL32) for t in ON_WINDOWS.values()]],
    ids=["macos", "windows", "windows on arm"],
)
def test_another_systems_objects_need_only_python_and_what_the_system_has(target, calls):
    needed = set()
    for text in (entry.shared_text(target), step_for(target)):
        names = symbols.needed_by(native.assemble(text, target))
        assert names >= set(re.findall(r"^declare \S+ @(\w+)\(", text, re.MULTILINE))
        needed |= names
    foreign = {name for name in needed if not name.startswith(("Py", "rabbet_"))}
    assert foreign - {"memcpy", "memset", "bzero", "__chkstk"} == calls


@pytest.mark.unix
def test_apples_objects_link():
    llvm, addresses = native._llvm(), {}
    # JITLink goes by the object's format. Only its registering of frames needs a real Mac.
    linker = llvm.create_lljit_compiler(native._machine(TARGETS["neon"]), use_jit_link=True)
    shared, step = entry.shared_text(ON_APPLE), step_for(ON_APPLE)
    for text, exports in [(shared, entry._NAMES), (step, ["rabbet_main"])]:
        code = native.assemble(text, ON_APPLE)
        assert code.startswith(bytes.fromhex("cffaedfe 0c000001"))  # Mach-O for 64-bit Arm
        builder = llvm.JITLibraryBuilder().add_object_img(code)
        for name in symbols.needed_by(code):
            builder.import_symbol(f"_{name}", addresses.get(name) or symbols.address_of(name))
        for name in exports:
            builder.export_symbol(f"_{name}")
        library = builder.link(linker, exports[0])
        addresses |= {name: library[f"_{name}"] for name in exports}
    assert all(addresses.values())


@pytest.mark.parametrize("target", [ON_APPLE, ON_WINDOWS["neon"]], ids=["macos", "windows"])
def test_arm_code_leaves_the_systems_register_alone(target):
    assembly = native.assemble(step_for(target), target, readable=True)
    assert {"17", "18", "19"} & set(re.findall(r"\b[xw](\d+)\b", assembly)) == {"17", "19"}


@pytest.mark.parametrize("name", ON_WINDOWS)
def test_a_large_frame_touches_each_page_of_windows_stack(name):
    k, target = Builder("f"), ON_WINDOWS[name]
    k.call("QueryPerformanceCounter", k.local(3 << 12))
    assembly = native.assemble(native.new_module(target).text({"f": k.function}), target, True)
    assert re.search(r"__chkstk|str\s+xzr, \[sp\]", assembly)


def test_a_symbol_that_cannot_be_linked_is_named():
    text = "declare void @absent_here()\ndefine void @f() {\ncall void @absent_here()\nret void\n}"
    with pytest.raises(rb.DeviceError, match="calls absent_here, which"):
        native.load(native.assemble(text, TARGETS[host_targets()[0]]), "f")


@pytest.mark.parametrize(
    ("told", "taken"), [((0, 0), (40, 700)), ((48, 1280), (48, 1280)), ((128, 16384), (64, 2048))]
)
def test_a_target_takes_the_sizes_of_the_caches_within_reason(told, taken):
    processor = system.Processor(first_cache=told[0] << 10, second_cache=told[1] << 10)
    target = TARGETS["avx2"]._replace(first_cache=40 << 10, cache_bytes=700 << 10)
    target = with_caches_of(processor, target)
    assert (target.first_cache >> 10, target.cache_bytes >> 10) == taken


def test_a_processor_with_none_of_the_targets_runs_and_says_why_once():
    def child():
        import warnings

        from click.testing import CliRunner

        from rabbet.backends.cpu import target
        from rabbet.cli.info import info

        target.__cpu_features__ = {}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            sums = [rb.jit(rb.sum)(rb.ones(n)).item() for n in (2, 3)]
        return sums, [str(each.message) for each in caught], CliRunner().invoke(info).output

    sums, (warning,), info = in_child(child)
    assert sums == [2, 3]
    assert all(re.search("processor lacks (AVX2|ASIMD)", text) for text in (warning, info))


def test_a_target_that_the_processor_lacks_is_refused():
    absent = next(name for name in TARGETS if name not in host_targets())
    with rb.config.override(target=absent), pytest.raises(rb.SettingError, match=absent):
        rb.jit(rb.exp)(rb.ones(3))
