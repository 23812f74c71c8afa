from itertools import combinations
from pathlib import Path
from xml.etree import ElementTree

from sdpa_graph import data_type, from_json
from sdpa_graph.explain.layout import lay_out
from sdpa_graph.explain.node_view import node_diagram
from sdpa_graph.explain.svg import to_svg
from sdpa_graph.frontend.pygraph import compilation_of
from sdpa_graph.nodes.targets import TARGETS
from tests.frontend.graphs import attention, attention_inputs, doubling, new_graph

SVG = "{http://www.w3.org/2000/svg}"


def diagram(graph):
    graph.validate()
    return node_diagram(compilation_of(graph).inferred, TARGETS["sm_90"])


def titles_by_region(graph):
    """Read off the picture: a box is in the band that it lies on."""

    def extent(group):
        x, y, width, height = (float(group[0].get(key)) for key in ("x", "y", "width", "height"))
        return x, y, x + width, y + height

    groups = ElementTree.fromstring(to_svg(diagram(graph))).findall(f"{SVG}g[@class]")
    bands = [group for group in groups if group.get("class") == "band"]
    boxes = [group for group in groups if group.get("class") not in ("band", "legend")]
    for a, b in combinations(map(extent, boxes), 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]

    def lies_on(box, band):
        inner, outer = extent(box), extent(band)
        return all(outer[n] < inner[n] and inner[n + 2] < outer[n + 2] for n in (0, 1))

    titles = {band[1].text: [box[1].text for box in boxes if lies_on(box, band)] for band in bands}
    assert sum(map(len, titles.values())) == len(boxes)
    return titles


def test_an_fp8_node_has_its_tensors_in_order_and_its_scalars_together():
    assert titles_by_region(attention("sdpa_fp8_backward")[0]) == {
        "1. clear": [],
        "2. bwd_dot_do_o": [
            *("q", "k", "v", "o", "dO", "stats", "12 scalars"),
            *("sdpa_fp8_backward", "dQ", "dK", "dV", "4 scalars"),
        ],
    }


def test_nodes_lie_in_the_region_that_fuses_them_even_if_they_share_a_name():
    graph, arguments = attention_inputs()
    o, _ = graph.sdpa(**arguments, score_mod=lambda g, s: g.tanh(s / 5.0, name="same"))
    projected = o.set_name("o").set_data_type(data_type.BFLOAT16) @ graph.tensor((64, 8), name="w")
    graph.relu(projected, name="same").set_output(True).set_name("y")
    assert {stage: set(titles) for stage, titles in titles_by_region(graph).items()} == {
        "1. fwd": {"q", "k", "v", "scores", "div(·, 5)", "tanh", "sdpa"},
        "2. matmul": {"o", "w", "matmul", "relu", "y"},
    }


def test_each_pass_of_one_attention_has_its_own_region():
    graph, arguments = attention_inputs()
    o, stats = graph.sdpa(**arguments)
    operands = [*(arguments[port] for port in "qkv"), o.set_output(True), graph.tensor_like(o)]
    for gradient in graph.sdpa_backward(*operands, stats):
        gradient.set_output(True)
    nodes = [
        [t for t in titles if t in ("sdpa", "sdpa_backward")]
        for titles in titles_by_region(graph).values()
    ]
    assert [each for each in nodes if each] == [["sdpa"], ["sdpa_backward"]]


def test_an_expanded_graph_is_one_node():
    graph = from_json(attention()[0].to_json(expanded=True))
    assert titles_by_region(graph)["1. fwd"] == [
        "q",
        "k",
        "v",
        "expanded",
        "sdpa.0::O",
        "sdpa.0::Stats",
    ]


def test_names_stay_text():
    graph, x, y = doubling()
    x.set_name("</text><script>&amp;")
    y.set_name("a\0\x1b\n\ud800\uffff名")
    titles = titles_by_region(graph)
    assert [*titles.values()] == [
        ["</text><script>&amp;", "mul(·, 2)", r"a\x00\x1b\n\ud800\uffff名"]
    ]


def test_long_arrows_are_cut_so_that_the_work_follows_the_node_count():
    graph, nodes = new_graph(), 400
    first = last = graph.exp(graph.tensor((4, 8)))
    for _ in range(nodes):
        last = last + first
    last.set_output(True)
    layout = lay_out(diagram(graph), lambda box: 50.0)
    assert len(layout.routes) >= 2 * nodes
    assert sum(map(len, layout.rows)) < 4 * nodes


def test_the_checks_that_an_old_expansion_gains_belong_to_no_node():
    saved = Path(__file__).parents[1] / "serialization/version_3_expanded.json"
    graph = from_json(saved.read_text())
    assert any(titles_by_region(graph).values())
    assert all(all(stage.node_names) for stage in compilation_of(graph).plan.kernels.stages)
