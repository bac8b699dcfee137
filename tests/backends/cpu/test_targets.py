"""Every target compiles a training step, whether or not this processor can run it."""

import re

import numpy as np
import pytest

import rabbet as rb
import rabbet.nn.functional as F
from rabbet.backends.cpu import backend
from rabbet.backends.cpu.runtime import entry as runtime
from rabbet.backends.cpu.runtime import native, pool
from rabbet.backends.cpu.target import TARGETS, host_targets

MULTIPLY_ADDS = {"avx512": r"vfmadd\w+ .*%zmm", "avx2": r"vfmadd\w+ .*%ymm", "neon": r"fmla\s+v\d"}


def loss(weights, images, labels):
    h = F.max_pool2d(F.relu(F.conv2d(images, weights[0], padding=1)), 2).reshape(4, 36, 16)
    h = F.scaled_dot_product_attention(h, h, h, is_causal=True)
    h = rb.scan(lambda c, x: (rb.tanh(c @ weights[1] + x), None), h[:, 0], h.swapaxes(0, 1))[0]
    return F.cross_entropy(F.gelu(h).astype(rb.float16), labels)


@pytest.mark.parametrize("name", TARGETS)
def test_a_step_compiles_to_the_vector_instructions_of_each_target(name, monkeypatch):
    target, texts = TARGETS[name], []

    def explain(self, graph, reusable, weights):
        texts.append(backend.Cpu(target, 2).compiler().text(graph, reusable))
        return usual(self, graph, reusable, weights)

    usual = backend.Cpu.explain
    monkeypatch.setattr(backend.Cpu, "explain", explain)
    weights = [rb.zeros(shape, dtype=rb.float32) for shape in [(16, 16, 3, 3), (16, 16)]]
    rb.explain(rb.grad(loss), weights, np.zeros((4, 16, 12, 12), np.float32), np.arange(4))
    assembly = native.assemble(texts[0], target, readable=True).replace("\t", " ")
    assert re.search(MULTIPLY_ADDS[name], assembly)
    assert ("%zmm" in assembly) == (name == "avx512")
    assert not re.search(r"\b(exp|log|tanh|erf|fma)f?\b", assembly), "it calls the C library"


@pytest.mark.parametrize("name", TARGETS)
def test_the_thread_pool_compiles_for_each_target(name):
    target = TARGETS[name]
    text = native.new_module(target).text({"dispatch": pool.dispatch(target, runtime._poll())})
    assert re.search(r"\b(pause|isb)\b", native.assemble(text, target, readable=True))


def test_a_target_that_the_processor_lacks_is_refused():
    absent = next(name for name in TARGETS if name not in host_targets())
    with rb.config.override(target=absent), pytest.raises(rb.SettingError, match=absent):
        rb.jit(rb.exp)(rb.ones(3))
