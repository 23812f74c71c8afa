"""docs/support.md, cell by cell."""

import re
from pathlib import Path

import pytest
import torch

from sdpa_graph.nodes.targets import TARGETS
from tests.support.cases import BF16, E4M3, E5M2, FP16, rig_of
from tests.support.sweeps import slow
from tests.support.variants import Variant, add_backward, add_forward

LENGTHS = ((70, 33), (101, 150))
NOT_APPLICABLE = "\N{EN DASH}"
OPTIONS = {
    "Causal mask, top left or bottom right": {"causal": True, "bottom_right": True},
    "Left and right bounds": {"left": 9, "right": 4},
    "Padding": {"lengths": LENGTHS},
    "`block_mask`": {"mask": "blocks"},
    "`attn_mask`": {"mask": "bij"},
    "`mask_mod`": {"mask": "document"},
    "Bias": {"bias": "hij"},
    "ALiBi": {"alibi": "built_in"},
    "Sink": {"sink": True},
    "Random dropout": {"dropout": "random"},
    "Dropout from a mask": {"dropout": "given"},
    "`score_mod`": {"score_mod": "relative"},
    "`attn_scale` as a tensor": {"scale_on": "device"},
    "Ragged tensors": {"lengths": LENGTHS, "ragged": "gaps", "layout": "bshd"},
    "Paged K and V": {"pages": (16, 16)},
    "Split-KV": {"splits": 2},
    "Deterministic": {"deterministic": True},
    "h_k ≠ h_v": {"heads": (6, 2, 3)},
    "d_qk ≠ d_v, each 64 or 128": {"d": 64, "d_v": 128},
    "Head size 192 or 256": {"d": 256},
    "Other head sizes up to 256": {"d": 80},
    "Head sizes from 257 to 576": {"d": 576, "d_v": 512},
    "A head size above 576": {"d": 577},
    "Rows that are not contiguous or not 16-byte aligned": {"layout": "odd"},
    "fp32 operands": {"dtype": torch.float32},
    "16-bit results": {"result_dtype": FP16},
    "FP8 results": {"result_dtype": E4M3},
    "e5m2 gradients with e4m3 activations": {"gradient_dtype": E5M2},
    "Scales per head": {"per_head": True},
    "An FP8 K and V with a 16-bit Q": {"dtype": BF16, "cache_dtype": E4M3},
}
NODES = [
    (add_nodes, is_fp8) for is_fp8 in (False, True) for add_nodes in (add_forward, add_backward)
]


def table(heading):
    page = (Path(__file__).parents[1] / "docs/support.md").read_text(encoding="utf-8")
    section = page.split(f"## {heading}")[1].split("\n## ")[0]
    rows = [line.strip("| ").split(" | ") for line in re.findall(r"^\| .*", section, re.MULTILINE)]
    return {label: cells for label, *cells in rows[1:]}


def verdict(add_nodes, case):
    rig = rig_of(add_nodes, case)
    if not rig.graph.check("sm_90").ok:
        return "no"
    stages = (stage for stage in rig.plan.stages if stage.flop and stage.name != "sweep")
    return " and ".join(sorted({stage.skeleton.family for stage in stages}))


def test_each_row_has_a_test():
    assert list(table("Options")) == list(OPTIONS)
    assert [label.strip("`") for label in table("Targets")] == list(TARGETS)


@pytest.mark.parametrize("d", [slow(64), 128])
@pytest.mark.parametrize("label", OPTIONS)
def test_an_option(label, d):
    for (add_nodes, is_fp8), cell in zip(NODES, table("Options")[label], strict=True):
        case = Variant(E4M3 if is_fp8 else BF16, d=d, fp8_node=is_fp8).but(**OPTIONS[label])
        assert cell in (NOT_APPLICABLE, verdict(add_nodes, case)), (add_nodes.__name__, case)


@pytest.mark.parametrize("target", TARGETS)
def test_a_target(target):
    _, fp8 = table("Targets")[f"`{target}`"]
    for dtype, cell in ((BF16, "yes"), (torch.float32, "yes"), (E4M3, fp8)):
        for add_nodes in (add_forward, add_backward):
            assert rig_of(add_nodes, Variant(dtype)).graph.check(target).ok == (cell == "yes")
