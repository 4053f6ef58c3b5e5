import numpy as np
import onnx
import pytest

from tests.support.pages import MARKUP, convolutions, dynamic_product
from tests.support.standard import parse

pytestmark = pytest.mark.browser

BRANCHES = """g (float[2] x, bool c) => (y) {
    a = Exp(x)
    y = If(c) <
        then_branch = t () => (float[2] same) { same = Identity(a) },
        else_branch = e () => (float[2] other) { other = Sin(a) }>
}"""


@pytest.fixture
def show(visit, tmp_path):
    def open_model(model):
        onnx.save(model, "net.onnx")
        return visit("show", tmp_path / "net.onnx")

    return open_model


def find(page, query):
    page.fill("#search", query)
    page.press("#search", "Enter")


def drawing(page):
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return page.evaluate("document.querySelector('#graph').toDataURL()")


def open_list(page, summary):
    """Its numbers, by their indices."""
    page.get_by_text(summary, exact=True).first.click()
    lines = page.inner_text("details[open] pre").splitlines()
    return {int(index): np.float32(number) for index, number in map(str.split, lines)}


def test_all_scales_of_a_dynamic_model_can_be_read(show):
    model, scales = dynamic_product()
    find(page := show(model), "scales_mul")
    assert open_list(page, "384 elements") == dict(enumerate(scales))


def test_a_convolution_lists_its_scales_with_their_indices(show):
    model, _, scales = convolutions(1280)
    find(page := show(model), "conv_integer")
    assert open_list(page, "1280 scales") == dict(enumerate(scales))
    assert page.locator("details[open]").bounding_box()["height"] > 700  # in no box of its own


@pytest.mark.parametrize(
    ("query", "count"), [("depthwise", 2), ("group", 2), ("group=144", 2), ("stride", 1)]
)
def test_attributes_are_searched(show, query, count):
    page = show(convolutions()[0])
    page.fill("#search", query)
    assert page.inner_text("#count").startswith(f"{count} found")


def test_a_branch_is_found_by_its_name(show):
    find(page := show(parse(BRANCHES)), "else_branch")
    assert page.inner_text("#details h2") == "if"
    find(page, "else_branch sin")
    assert page.inner_text("#details h2") == "sin"


def test_each_branch_leads_to_the_other_and_to_the_makers_of_its_inputs(show):
    page = show(parse(BRANCHES))
    box = page.locator("#graph").bounding_box()
    for y in range(100, 650, 10):  # down the middle, as far as the If
        page.mouse.click(box["width"] / 2, y)
        if page.locator("#details h2").all_inner_texts() == ["if"]:
            break
    page.mouse.dblclick(box["width"] / 2, y)
    assert page.inner_text("#path").endswith("else_branch")
    page.get_by_text("Go to then_branch").click()
    assert page.inner_text("#path").endswith("then_branch")
    find(page, "then_branch input")
    page.click("h3:text('Comes from') + dl a")
    assert (page.inner_text("#path"), page.inner_text("#details h2")) == ("net.onnx", "exp")


def test_a_link_leads_to_the_top_of_the_panel(show):
    page = show(convolutions()[0])
    page.set_viewport_size({"width": 1200, "height": 350})
    find(page, "conv_integer")
    link = page.locator("h3:text('Read by') + dl a")
    link.scroll_into_view_if_needed()
    assert page.evaluate("details.scrollTop") > 0
    link.click()
    assert (page.inner_text("#details h2"), page.evaluate("details.scrollTop")) == ("requantize", 0)


@pytest.mark.parametrize("key", ["ArrowDown", "ArrowRight"])
@pytest.mark.parametrize("after", ["#zoom-in", "#matches a", "#details a", "the search"])
def test_arrows_move_the_drawing_wherever_the_focus_is(show, after, key):
    find(page := show(convolutions(layers=8)[0]), "conv_integer")
    if after.startswith("#"):
        page.locator(after).first.click()
    before = drawing(page)
    assert drawing(page) == before
    page.keyboard.press(key)
    assert drawing(page) != before


def test_a_query_can_still_be_edited(show):
    page = show(convolutions()[0])
    for key in ("/", "a", "b", "ArrowLeft", "-"):
        page.keyboard.press(key)
    assert page.input_value("#search") == "a-b"


@pytest.mark.parametrize("address", ["#99/5", "#0/999", "#0/", "#conv"])
def test_an_address_of_nothing_gives_a_message(show, address):
    page = show(convolutions()[0])
    page.goto(page.url + address)
    page.reload()
    assert page.inner_text("#problem") == f"This page has nothing at {address}."
    assert not page.inner_text("#details")
    find(page, "requantize")
    assert page.is_hidden("#problem")


def test_the_title_is_the_files_name(show):
    model = convolutions()[0]
    model.graph.name = "/home/author/exported.onnx"
    page = show(model)
    assert (page.title(), page.inner_text("#path")) == ("net.onnx: quantir show", "net.onnx")


def test_names_stay_text(show):
    model = convolutions()[0]
    model.graph.node[0].name = MARKUP
    find(page := show(model), "img")
    assert MARKUP in page.inner_text("#details")
    assert not page.locator("img").count()
