"""The algebra of positions, against Python's integers."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from trueno.core.expr import Digit, Expr, flatten, position, unflatten

X, Y = Expr("symbol", "i32"), Expr("symbol", "i32")
sizes = st.sampled_from([1, 2, 3, 4, 5, 6, 8, 12, 16])


def evaluate(index, values):
    def atom(a):
        if not isinstance(a, Digit):
            return values[a.expr]
        base = evaluate(a.base, values)
        assert base >= 0, "a kernel divides without a sign"
        return base // a.divisor % a.modulus if a.modulus else base // a.divisor

    return index.offset + sum(atom(a) * factor for a, factor in index.terms)


@settings(max_examples=400)
@given(st.data())
def test_simplifying_keeps_every_value_within_its_bounds(data):
    x, y = position(X, 24), position(Y, 5)
    points = [(a, b) for a in range(24) for b in range(5)]
    known = [(x, [a for a, _ in points]), (y, [b for _, b in points])]
    for _ in range(6):
        (a, left), (b, right) = (data.draw(st.sampled_from(known)) for _ in range(2))
        n, top = data.draw(sizes), max(left)
        step = data.draw(
            st.sampled_from(
                [
                    lambda a, b, n=n: a * n + b,
                    lambda a, b, n=n: a + n,
                    lambda a, b, n=n: a // n,
                    lambda a, b, n=n: a % n,
                    lambda a, b, n=n: a // n * n + a % n,
                    lambda a, b, top=top: a * -1 + top,
                ]
            )
        )
        index, expected = step(a, b), list(map(step, left, right))
        assert [evaluate(index, {X: p, Y: q}) for p, q in points] == expected
        assert index.low <= min(expected) and max(expected) <= index.high
        known.append((index, expected))


@given(st.lists(sizes, max_size=4), st.sampled_from([1, 4]))
def test_taking_a_position_apart_and_together_leaves_no_division(shape, width):
    shape = (*shape, 4 * 3)
    flat = position(X, math.prod(shape) // width) * width + (width - 1)
    assert flatten(unflatten(flat, shape), shape) == flat
