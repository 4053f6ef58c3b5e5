import json
import re

import numpy as np

from quantir import ir
from quantir.runtime import primitives as p
from quantir.viewer.page import render_page


def page_with(name):
    b = ir.Builder(ir.Origin(name, name=name))
    return render_page(
        b.finish({name: b.emit(p.EXP, b.input(f"{name}1", np.float32, [name]))}), name
    )


def test_names_stay_text():
    page = page_with("</script><!--<b>$style\x1b\u202e\udc80")
    assert page.count("<") == page_with("plain").count("<")
    assert page.replace("\n", "").isprintable()
    drawing = json.loads(re.search(r'"application/json">(.*?)</script>', page)[1])
    assert drawing["tensors"][1]["names"] == [r"</script><!--<b>$style\x1b\u202e\udc80"]
    assert not re.search(r"innerHTML|outerHTML|insertAdjacentHTML|document\.write", page)


def test_the_page_loads_nothing():
    page = page_with("plain")
    assert "default-src 'none'" in page
    assert not re.search(r"https?:|\bsrc=|<link|url\(|\bimport\b", page)
