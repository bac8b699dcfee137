"""A step length that meets the strong Wolfe conditions (Nocedal and Wright, 2006, section 3.5).

Bracketing and zooming are one loop, so that a compiled search holds the objective only once. The
constants and safeguards are PyTorch's, so the two try the same lengths.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.base import trees
from rabbet.graph.builder import thread
from rabbet.transforms.control import cond, while_loop

Carry = TypeVar("Carry")

_DECREASE, _CURVATURE = 1e-4, 0.9  # c1 and c2 of the conditions
_LEAST_GROWTH, _MOST_GROWTH = 0.01, 10  # of a length, by its last increase and as a factor
_MARGIN = 0.1  # the share of a bracket, at either end, in which trials make too little progress


def repeat(test: Callable[[Carry], Array], body: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """`while_loop`, except that eagerly it is Python's, so the user's closure is not traced."""
    if thread.trace is not None:
        return while_loop(test, body, carry)
    while test(carry):
        carry = body(carry)
    return carry


def branch(flag: Array, then: Callable[[], Carry], otherwise: Callable[[], Carry]) -> Carry:
    """Likewise for `cond`."""
    if thread.trace is not None:
        return cond(flag, then, otherwise)
    return then() if flag else otherwise()


def either(flag: Array, first: Carry, second: Carry) -> Carry:
    """One of two trees of arrays."""
    if thread.trace is None:
        return first if flag else second
    (ones, structure), others = trees.flatten(first), trees.leaves(second)
    return trees.unflatten(structure, [rb.where(flag, *pair) for pair in zip(ones, others)])


class Point(NamedTuple):
    """The objective at some length along the line."""

    length: Array
    loss: Array
    slope: Array


class Search(NamedTuple):
    best: Point  # until a minimum is bracketed, the last point
    gradient: Array  # at `best`
    other: Point  # the far end of the bracket
    trial: Array  # the next length
    evaluations: Array
    bracketed: Array
    stalled: Array  # the last trial was within the margin
    done: Array


def strong_wolfe(
    objective: Callable[[Array], tuple[Point, Array]],
    origin: Point,
    gradient: Array,
    length: Array,
    budget: Array,
    resolution: Array,
) -> Search:
    """Try `length`, then at most `budget` more, until the bracket is narrower than `resolution`.

    `objective` gives the point and the gradient at a length. A loss that is NaN counts as too high.
    """

    def tried(search: Search) -> Search:
        best, bracketed = search.best, search.bracketed
        new, new_gradient = objective(search.trial)
        evaluations = search.evaluations + 1
        spent = evaluations > budget
        too_high = ~(new.loss <= origin.loss + _DECREASE * new.length * origin.slope)
        too_high |= (bracketed | (evaluations > 2)) & (new.loss >= best.loss)
        found = ~too_high & (abs(new.slope) <= -_CURVATURE * origin.slope)
        ends_bracket = too_high | (~bracketed & ~found & (new.slope >= 0))
        replaces = ~ends_bracket | (new.loss < best.loss)
        turns = ends_bracket | (new.slope * (search.other.length - best.length) >= 0)
        other = either(replaces, either(turns, best, search.other), new)
        kept = either(replaces, (new, new_gradient), (best, search.gradient))
        # With no bracket and no evaluation left, the lower of the two ends is taken.
        lower = either(new.loss < origin.loss, (new, new_gradient), (origin, gradient))
        kept = either(spent & ~bracketed, lower, kept)
        bracketed = bracketed | ends_bracket
        inside, stalled = _inside(kept[0], other, search.stalled)
        least = new.length + _LEAST_GROWTH * (new.length - best.length)
        beyond = _cubic_minimum(best, new, least, new.length * _MOST_GROWTH)
        narrow = bracketed & (abs(other.length - kept[0].length) < resolution)
        trial, done = rb.where(bracketed, inside, beyond), found | spent | narrow
        return Search(*kept, other, trial, evaluations, bracketed, stalled & bracketed, done)

    no = rb.zeros_like(length, dtype=rb.bool)
    start = Search(origin, gradient, origin, length, rb.zeros_like(budget), no, no, no)
    return repeat(lambda search: ~search.done, tried, start)


def _inside(one: Point, other: Point, stalled: Array) -> tuple[Array, Array]:
    """The next length in a bracket, and whether it is within the margin, as it may be only once."""
    low, high = rb.minimum(one.length, other.length), rb.maximum(one.length, other.length)
    length, margin = _cubic_minimum(one, other, low, high), _MARGIN * (high - low)
    near = rb.minimum(high - length, length - low) < margin
    moved = near & (stalled | (length >= high) | (length <= low))
    away = rb.where(high - length < length - low, high - margin, low + margin)
    return rb.where(moved, away, length), near & ~moved


def _cubic_minimum(a: Point, b: Point, low: Array, high: Array) -> Array:
    """That of the cubic with these losses and slopes, within bounds; if none, their middle."""
    span = b.length - a.length
    bend = a.slope + b.slope - 3 * (b.loss - a.loss) / span
    root = rb.sign(span) * rb.sqrt(bend * bend - a.slope * b.slope)
    length = b.length - span * ((b.slope + root - bend) / (b.slope - a.slope + 2 * root))
    return rb.where(rb.isnan(length), (low + high) / 2, rb.clip(length, low, high))
