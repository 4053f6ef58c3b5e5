from pathlib import Path

import onnx
import pytest

from tests.support.pages import MARKUP
from tests.support.standard import parse

pytestmark = pytest.mark.browser

LACKING = ["Sin", "Cos", "Exp", "Log", "Sqrt", "Tanh", "Abs", "Neg", "Erf", "Floor", "Ceil"]


@pytest.fixture
def page(visit, tmp_path):
    Path("zoo").mkdir()
    Path("chip.toml").write_text("version = 2\n[primitives.matmul]\n")
    for operator in (*LACKING, "Mystery"):
        model = parse(f"g (float[2, 2] x) => (y) {{ p = MatMul(x, x) y = {operator}(p) }}")
        model.graph.node[1].name = MARKUP
        onnx.save(model, f"zoo/{operator}.onnx")
    return visit("coverage", tmp_path / "zoo", "--target", tmp_path / "chip.toml")


def test_the_title_names_the_models_and_the_target_and_no_path_is_whole(page, tmp_path):
    assert page.inner_text("h1") == "Coverage of zoo on chip.toml"
    assert "zoo/Mystery.onnx" in page.inner_text("body")
    assert tmp_path.name not in page.content()


def test_a_dot_leads_to_its_row_below_headings_that_stay_in_view(page):
    page.set_viewport_size({"width": 1200, "height": 400})
    page.click("a[href='#next6'] circle.models")
    heading, row = (page.locator(x).first.bounding_box() for x in ("th", "#next6:target"))
    assert page.locator("#next1").bounding_box()["y"] < 0
    assert heading["y"] == pytest.approx(0, abs=1)
    assert heading["height"] <= row["y"] < 400


def test_every_dot_is_in_the_legend_and_no_cell_is_blank(page):
    colours = "(all) => all.map((each) => getComputedStyle(each).color)"
    dots, legend = (page.locator(x).evaluate_all(colours) for x in ("circle", ".legend span"))
    assert set(dots) == set(legend)
    assert len(set(legend)) == 2
    assert all(page.locator("td").all_text_contents())


def test_names_stay_text(page):
    page.get_by_text("zoo/Sin.onnx: nodes").click()
    page.click("details[open] summary:text-is('1')")
    assert MARKUP in page.inner_text("details[open]")
    assert not page.locator("img, script").count()
