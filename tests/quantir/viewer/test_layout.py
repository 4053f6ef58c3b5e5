from itertools import combinations, pairwise

import numpy as np
import pytest

from quantir.viewer.layout import Box, Link, Port, assign_rows, place


def laid_out(boxes, pairs):
    links = [Link(Port(boxes[source]), Port(boxes[target])) for source, target in pairs]
    assign_rows(boxes, links)
    place(boxes, links)
    return links


@pytest.mark.parametrize("seed", range(5))
def test_boxes_do_not_overlap_and_links_run_down_between_them(seed):
    rng = np.random.default_rng(seed)
    boxes = [Box(*rng.integers(20, 300, 2).tolist()) for _ in range(60)]
    links = laid_out(boxes, [sorted(rng.choice(60, 2, replace=False)) for _ in range(90)])
    for a, b in combinations(boxes, 2):
        apart = a.y + a.height < b.y or b.y + b.height < a.y
        assert apart or abs(a.x - b.x) > (a.width + b.width) / 2
    for link in links:
        source, target = link.source.box, link.target.box
        assert link.points[0] == (round(source.x), source.y + source.height)
        assert link.points[-1] == (round(target.x), target.y)
        for (x, top), (next_x, bottom) in pairwise(link.points):
            assert top <= bottom
            for box in boxes:
                if box.y < bottom and box.y + box.height > top:
                    assert x == next_x
                    assert abs(x - box.x) > box.width / 2


def test_a_side_branch_sits_just_above_its_reader():
    boxes = [Box(50, 20) for _ in range(5)]
    laid_out(boxes, [(0, 2), (2, 3), (3, 4), (1, 4)])
    assert [box.row for box in boxes] == [0, 2, 1, 2, 3]


def test_parallel_branches_do_not_cross():
    boxes = [Box(50, 20) for _ in range(6)]
    laid_out(boxes, [(0, 1), (0, 2), (1, 4), (2, 3), (3, 5), (4, 5)])
    assert (boxes[1].x < boxes[2].x) == (boxes[4].x < boxes[3].x)


def test_a_deep_lopsided_graph_stays_on_one_screen():
    boxes = [Box(200, 20) for _ in range(600)]
    laid_out(boxes, [(n, n // 2 * 2 + 2) for n in range(598)])
    assert np.ptp([box.x for box in boxes]) < 1000
