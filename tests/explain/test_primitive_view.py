import re
import subprocess
import sys
from itertools import combinations
from xml.etree import ElementTree

import pytest

from examples.draw_fp8_backward import fp8_backward
from sdpa_graph import heur_mode
from tests.docs.pages import ROOT
from tests.explain.test_landing import GRAPHS
from tests.frontend.graphs import attention, doubling, new_graph
from tests.support.cases import rig_of

SVG = "{http://www.w3.org/2000/svg}"
MARKS = {"folded": "<{}>", "dropped": "~{}~"}


def extent(group):
    x, y, width, height = (float(group[0].get(key)) for key in ("x", "y", "width", "height"))
    return x, y, x + width, y + height


def read(picture):
    """{stage: {box: text}}, by where the boxes lie. The text has no spaces, but has MARKS."""
    groups = ElementTree.fromstring(picture).findall(f"{SVG}g[@class]")
    boxes = [group for group in groups if group.get("class") in ("hook", "skeleton")]
    for a, b in combinations(map(extent, boxes), 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]
    stages = {}
    for band in (group for group in groups if group.get("class") == "band"):
        found, outer = stages.setdefault(band[1].text, {}), extent(band)
        for box in [box for box in boxes if outer[1] < extent(box)[1] < outer[3]]:
            assert all(
                outer[n] < extent(box)[n] < extent(box)[n + 2] < outer[n + 2] for n in (0, 1)
            )
            title, *words = box.iter(f"{SVG}text")
            text = "".join(MARKS.get(x.get("class"), "{}").format(x.text) for x in words)
            found[title.text] = found.get(title.text, "") + text.replace(" ", "")
            boxes.remove(box)
    assert not boxes
    return stages


def test_fp8_backward_has_each_scale_and_amax_in_its_hook():
    stages = read(fp8_backward().to_svg("primitives"))
    names = ["1. clear", "2. bwd_dot_do_o", "3. bwd_transpose_k", "4. bwd_dq_dk_dv"]
    assert [*stages] == [*names, "5. bwd_convert_dq"]
    _, rows, keys, loop, conversion = stages.values()
    assert "delta=row_sum(fp32(dO)*fp32(o))*descale_dO*descale_o" in rows["body"]
    assert "live_k=<where>(t2,k,0)[allalsoin4]" in keys["body"]
    assert "S=s<*>attn_scale<*>descale_q*descale_k" in loop["loop.first"]
    assert "=P~*1~~*1~<*>scale_s" in loop["loop.first"]
    assert "unmasked:exp2(fma(s,u[" in loop["loop.first"]
    assert "dP=dp<*>descale_dO*descale_v" in loop["loop.second"]
    assert "mask=column<->row<<=>0" in loop["loop.bounds"]
    assert loop["matmul"].count("@") == 5
    watched = re.search(r"(t\d+)=dS<\*>attn_scale", loop["loop.second"])[1]
    assert loop["loop.finish_amax"] == f"amax_dP=amax({watched})"
    for name, text in (
        ("dV", loop["dv.finish"]),
        ("dK", loop["dk.finish"]),
        ("dQ", conversion["body"]),
    ):
        assert re.search(rf"{name}=e4m3\((t\d+)\*scale_{name}\)amax_{name}=amax\(\1\)", text)


def test_the_manual_s_picture_is_current():
    kept = (ROOT / "docs/fp8_backward.svg").read_text(encoding="utf-8")
    remedy = "run: python examples/draw_fp8_backward.py docs/fp8_backward.svg"
    assert read(kept) == read(fp8_backward().to_svg("primitives")), remedy


@pytest.mark.filterwarnings("ignore:.*queries times keys")
@pytest.mark.parametrize("name", GRAPHS)
def test_every_stage_has_a_box_and_every_tensor_is_named(name):
    add_nodes, case = GRAPHS[name]
    rig = rig_of(add_nodes, case)
    stages = read(rig.graph.to_svg("primitives"))
    assert [stage.split()[1] for stage in stages] == rig.stage_names
    for stage, boxes in zip(rig.plan.stages, stages.values(), strict=True):
        assert all(
            buffer.name in "".join(boxes.values())
            for buffer in stage.buffers
            if buffer.position is not None
        )


def test_the_user_s_names_label_the_formulas():
    graph = new_graph()
    x, w = graph.tensor((4, 8), name="x"), graph.tensor((8, 8), name="w")
    hidden = graph.tanh(graph.matmul(x, w, name="product")).set_name("x")
    ((hidden + 1.0) * (hidden - (x - 2.0))).set_output(True).set_name("y")
    (boxes,) = read(graph.to_svg("primitives")).values()
    assert boxes["matmul"] == "product=x@w"
    assert boxes["finish"] == "x#2=tanh(product)y=(x#2+1)*(x#2-(x-2))"


def test_an_output_that_is_only_a_view_is_shown():
    graph = new_graph()
    part = graph.slice(graph.tensor((4, 8), name="x"), [slice(None), slice(1, 7, 2)])
    graph.transpose(part, [1, 0]).set_output(True).set_name("y")
    assert read(graph.to_svg("primitives")) == {"1. pointwise": {"body": "y=x[:,1:7:2].T"}}


def test_the_selected_plan_is_drawn():
    graph, _ = attention(dim=(2, 4, 512, 64), backend="triton", target="sm_90")
    assert "feeds" in read(graph.to_svg("primitives"))["1. fwd"]
    graph.create_execution_plans([heur_mode.FALLBACK])
    assert "feeds" not in read(graph.to_svg("primitives"))["1. fwd"]
    assert "portable plan" in graph.to_svg()


def test_names_stay_text():
    graph, x, y = doubling()
    x.set_name("</text><script>&amp;")
    y.set_name("a\0\x1b\n\ud800\uffff名")
    (boxes,) = read(graph.to_svg("primitives").encode()).values()
    assert boxes == {"body": r"a\x00\x1b\n\ud800\uffff名=</text><script>&amp;*2"}


def test_a_chain_may_be_longer_than_python_s_stack_is_deep():
    graph = new_graph()
    last = graph.tensor((4, 8))
    for _ in range(1100):
        last = graph.sin(last)
    last.set_output(True).set_name("y")
    stages = read(graph.to_svg("primitives"))
    assert sum(boxes["body"].count("sin(") for boxes in stages.values()) == 1100


def test_an_unknown_view_is_refused():
    with pytest.raises(ValueError, match="view must be one of nodes, primitives, not 'hooks'"):
        doubling()[0].to_svg("hooks")


def test_drawing_imports_neither_torch_nor_triton():
    script = (
        "import sys; from examples.draw_fp8_backward import fp8_backward;"
        "fp8_backward().to_svg('primitives'); print({'torch', 'triton'} & sys.modules.keys())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert printed == "set()\n"
