"""Models with sequences and optionals, and a comparison of results that may be lists or None."""

from tests.support.models import assert_close
from tests.support.standard import parse

APPENDING = parse("""g (int64 n, float[N, 2] x) => (float[2, ?, ?] y, seq(float[?, 2]) rows) {
    none = SequenceEmpty()
    rows = Loop(n, , none) <body = b (int64 i, bool c, seq(float[?, 2]) old)
        => (bool d, seq(float[?, 2]) new) {
        d = Identity(c)
        step = Cast<to = 1>(i)
        row = Add(x, step)
        new = SequenceInsert(old, row)
    }>
    stacked = ConcatFromSequence<axis = 0, new_axis = 1>(rows)
    y = Transpose(stacked)
}""")

RECURRENT = parse("""g (int64 n, float[2, 3] x) => (bool has) {
    none = Optional<type = float[?, ?]>()
    state = Loop(n, , none) <body = b (int64 i, bool c, optional(float[?, ?]) old)
        => (bool d, optional(float[?, ?]) new) {
        d = Identity(c)
        known = OptionalHasElement(old)
        h = If(known) <
            then_branch = t () => (float[?, ?] a) { g = OptionalGetElement(old)  a = Transpose(g) },
            else_branch = e () => (float[?, ?] f) { f = Identity(x) }>
        new = Optional(h)
    }>
    has = OptionalHasElement(state)
}""")

PASSING = parse("""g (seq(float[N, 2]) s, optional(int64[2]) o, optional(seq(float[1])) both)
    => (seq(float[N, 2]) t, optional(int64[2]) p, optional(seq(float[1])) either) {
    t = Identity(s)
    p = Identity(o)
    either = Identity(both)
}""")


def assert_same_values(actual, expected, **tolerances):
    for ours, theirs in zip(actual, expected, strict=True):
        assert isinstance(ours, list) == isinstance(theirs, list)
        if isinstance(theirs, list):
            assert_same_values(ours, theirs, **tolerances)
        elif theirs is None:
            assert ours is None
        else:
            assert_close([ours], [theirs], **tolerances)
