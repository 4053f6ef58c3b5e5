import json
from pathlib import Path

import onnx
import pytest

from tests.support.pages import MARKUP, broken_chip, channels_last

pytestmark = pytest.mark.browser


def shown(page, column=".name"):
    cells = page.locator(f"#nodes tbody tr:visible {column}")
    return [text.splitlines()[0] for text in cells.all_inner_texts()]


def test_the_strip_shows_the_one_wrong_channel(visit):
    strip = visit(*broken_chip()[1]).locator("details[open] .strip")
    assert "100.0% wrong at [3]" in strip.inner_text()
    assert strip.locator("rect").all_text_contents() == ["[3]: 100.0% wrong"]
    whole, cell = (strip.locator(tag).bounding_box() for tag in ("svg", "rect"))
    assert round((cell["x"] - whole["x"] - 1) / cell["width"]) == 3


def test_an_example_is_found_in_a_channels_last_dump(visit, capsys):
    dump, command = broken_chip(store=channels_last)
    diagnosis = visit(*command).locator("details[open]")
    printed = " ".join(capsys.readouterr().out.split())
    assert "on axis 3" in printed
    assert "axis 3 across (0 to 143)" in diagnosis.inner_text()
    rows = diagnosis.locator("tbody tr").all_inner_texts()
    assert len(rows) == 3
    for index, expected, found in (row.split("\t") for row in rows):
        assert dump["t1"][tuple(json.loads(index))] == int(found) == int(expected) ^ 16
        assert f"{index} is {found}, not {expected}" in printed


def test_an_accumulator_that_differs_is_named(visit):
    page = visit(*broken_chip("t1:accumulator")[1])
    for place in (".verdict", "details[open] summary", "#node1"):
        assert "t1:accumulator" in page.inner_text(place)


def test_the_filter_takes_words_and_counts_its_rows(visit):
    page = visit(*broken_chip()[1])
    page.fill("#filter", "Layer.2 query")
    assert (shown(page), page.inner_text("#count")) == (["/layer.2/query"], "1 of 4 nodes")
    assert "identical" in page.text_content("#node2.mismatch")  # its drift
    page.fill("#filter", "identical")
    assert shown(page, ".status") == ["identical"] * 2
    page.fill("#filter", "nothing such")
    assert page.inner_text("#count") == "0 of 4 nodes"


def test_a_dot_leads_to_its_filtered_row_and_back_leads_to_the_filter(visit):
    page = visit(*broken_chip()[1])
    page.fill("#filter", "layer.2")
    page.click("a[href='#node1'] circle.mismatch")
    page.wait_for_selector("#node1:target")
    assert 0 < page.locator("#node1").bounding_box()["y"] < 700
    page.go_back()
    page.wait_for_selector("#node1", state="hidden")
    assert (page.input_value("#filter"), shown(page)) == ("layer.2", ["/layer.2/query"])


def test_the_filter_holds_after_a_visit_to_another_page(visit):
    page = visit(*broken_chip()[1])
    page.fill("#filter", "layer.2")
    visit("show", "net.onnx").go_back()
    page.wait_for_selector("#node1", state="hidden")
    assert (page.input_value("#filter"), shown(page)) == ("layer.2", ["/layer.2/query"])


def test_the_table_and_the_plot_explain_themselves(visit):
    page = visit(*broken_chip()[1])
    meanings = page.inner_text("ul.hint")
    assert "Drift: " in meanings
    assert "A dash means" in meanings
    assert all(page.locator("td").all_text_contents())
    colour = "(element) => getComputedStyle(element)"
    dot = page.locator("circle.mismatch").first.evaluate(f"{colour}.fill")
    assert page.locator(".legend .mismatch").evaluate(f"{colour}.color") == dot


def test_the_headings_stay_in_view_and_show_the_sort(visit):
    page = visit(*broken_chip(layers=40)[1])
    heading = page.locator("#nodes th").nth(1)
    for way, first in (("ascending", "/layer.0/query"), ("descending", "/layer.39/key")):
        heading.click()
        assert (heading.get_attribute("aria-sort"), shown(page)[0]) == (way, first)
    assert "▼" in heading.evaluate("(heading) => getComputedStyle(heading, '::after').content")
    page.locator("#nodes th").first.click()
    assert page.locator("[aria-sort]").all_inner_texts() == ["#"]
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    assert page.locator("#node1").bounding_box()["y"] < 0
    assert heading.bounding_box()["y"] == pytest.approx(0, abs=1)


def test_the_title_names_the_model_and_the_dump(visit):
    broken_chip()
    model, dump = (Path(name).absolute() for name in ("net.onnx", "chip.npz"))
    page = visit("compare", model, "inputs.npz", "--against", dump)
    assert page.inner_text("h1") == "net.onnx against chip.npz"


def test_names_stay_text(visit):
    command, model = broken_chip()[1], onnx.load("net.onnx")
    model.graph.node[0].name = MARKUP
    onnx.save(model, "net.onnx")
    page = visit(*command)
    page.fill("#filter", "<img")
    assert shown(page) == [MARKUP]
    assert not page.locator("img").count()
