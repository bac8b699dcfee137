"""Gradients of half types add up in float32, however their terms come about."""

import pytest

import rabbet as rb


def wide_sum(x):
    return x.astype(rb.float32).sum()


def scanned(w, terms):
    return rb.scan(lambda total, term: (total + wide_sum(w) * term, None), 0.0, rb.asarray(terms))[
        0
    ]


USES = {
    "whole": lambda w, terms: sum(wide_sum(w) * term for term in terms),
    "scanned": scanned,
    "one row": lambda w, terms: sum(wide_sum(w[0]) * term for term in terms),
    "tiled": lambda w, terms: sum(wide_sum(w[:1]) * term + wide_sum(w[1:]) for term in terms),
    "overlapping": lambda w, terms: sum(wide_sum(w[: 1 + n % 2]) * t for n, t in enumerate(terms)),
    "gathered": lambda w, terms: sum(wide_sum(w[rb.asarray([0, 2])]) * term for term in terms),
    "looked up at once": lambda w, terms: wide_sum(
        w[rb.asarray([[0, 2]] * len(terms))] * rb.asarray(terms, w.dtype)[:, None]
    ),
    "looked up by two indices": lambda w, terms: wide_sum(
        w[None][rb.zeros((6, 2), int), rb.asarray([[1, 0]] * 6)]
        * rb.asarray(terms, w.dtype)[:, None]
    ),
    "mixed": lambda w, terms: wide_sum(w) * terms[0] + sum(wide_sum(w[0]) * t for t in terms[1:]),
}


@pytest.mark.parametrize("mode", [lambda f: rb.disable_jit()(f), rb.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("dtype", "large"), [(rb.bfloat16, 256.0), (rb.float16, 2048.0)])
@pytest.mark.parametrize("name", USES)
def test_small_terms_are_not_lost_beside_large_ones(name, dtype, large, mode):
    terms = [large, 1.0, 1.0, 1.0, 1.0, large]
    gradient = mode(rb.grad(lambda w: USES[name](w, terms)))(rb.ones(3, dtype))
    assert gradient.dtype == dtype and gradient[0].item() == 2 * large + 4
