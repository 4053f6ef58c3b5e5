import itertools

import pytest

import quantir
from quantir import ir
from quantir.ir import primitives as p
from tests.support import primitive_reference as reference


def test_every_primitive_has_a_meaning():
    assert p.CONV_INTEGER in reference.built_in()
    assert [each for each in reference.built_in() if not each.meaning] == []


def test_the_page_is_not_stale():
    assert reference.PAGE.read_text("utf-8") == reference.render(), "run `make primitives`"


@pytest.mark.parametrize("primitive", [p.EQUAL, p.WHERE], ids=str)
def test_the_search_for_types_finds_what_trying_every_combination_does(primitive):
    expected = set()
    for dtypes in itertools.product(reference.TYPES, repeat=len(primitive.operands)):
        try:
            primitive.result_types(*(ir.Value(ir.TensorType(each, None)) for each in dtypes))
        except quantir.ModelError:
            continue
        expected.add(dtypes)
    choices = (chosen for chosen, _ in reference.accepted_types(primitive, {}))
    assert {tuple(map(chosen.get, primitive.operands)) for chosen in choices} == expected


def test_operands_of_one_type_are_listed_together():
    assert list(reference.type_lines(p.MATMUL_INTEGER, {})) == [
        "`x`, `x_zero_point`: int8, uint8, int16, uint16",
        "`w`, `w_zero_point`: int8, uint8, int16, uint16",
        "`bias`: int32, int64",
        "Not every combination is accepted",
        "Result: the type of `bias`",
    ]
