"""A release of torch that lacks one of its private names breaks only what cannot do without it."""

import importlib.util
import pkgutil
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import sdpa_graph
from sdpa_graph.backends import torch_private
from sdpa_graph.pytorch.runtime.cache import LAUNCHES
from tests.pytorch.support import DEVICES, assert_matches_float64, randn

SOURCE = Path(torch_private.__file__)


def fresh_module():
    spec = importlib.util.spec_from_file_location("without", SOURCE)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def paths():
    with mock.patch.object(pkgutil, "resolve_name") as resolve:
        on_demand = fresh_module()._ON_DEMAND.values()
    return [call.args[0] for call in resolve.call_args_list] + [path for path, _ in on_demand]


PATHS = paths()


def load_without(path):
    """The module, as it would be. Torch has its name back afterwards, since it needs it itself."""
    with pytest.MonkeyPatch.context() as patch:
        if ":" in path:
            home, _, name = path.replace(":", ".").rpartition(".")
            patch.delattr(pkgutil.resolve_name(home), name, raising=False)
        else:
            patch.setitem(sys.modules, path, None)
        module = fresh_module()
        for name, (own, _) in module._ON_DEMAND.items():
            if own == path:
                getattr(module, name)
    return module


@pytest.fixture
def lose(monkeypatch):
    """Gives the package the stand-in for a name, wherever it has been imported."""

    def lose(path):
        module = load_without(path)
        monkeypatch.setitem(sys.modules, module.__name__, module)  # where Dynamo looks for it
        for name, new in vars(module).items():
            old = getattr(torch_private, name)
            if _is_stand_in(new) and not name.startswith("_"):
                for user in [x for key, x in sys.modules.items() if key.startswith("sdpa_graph.")]:
                    if vars(user).get(name) is old:
                        monkeypatch.setattr(user, name, new)
        LAUNCHES.clear()
        torch._dynamo.reset()

    return lose


def _is_stand_in(x):
    return type(x).__name__ == "_Missing" or getattr(x, "__module__", "") in (
        "without",
        "torch.cuda",
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("path", PATHS)
def test_attention_survives_the_loss_of_any_one(path, device, lose):
    sdpa_graph.attention(*(operands := randn(3, 1, 2, 9, 16, device=device)))
    lose(path)
    for _ in ("first", "repeated"):
        assert_matches_float64(*operands, is_causal=True, mask_mod=lambda b, h, i, j: i - j < 4)
    with torch.autocast(device, torch.float16):
        assert sdpa_graph.attention(*operands).dtype == torch.float16
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        sdpa_graph.attention(*(torch.autograd.forward_ad.make_dual(x, x) for x in operands))


def test_the_package_imports_without_all_of_them():
    program = f"""if True:
        import pkgutil, torch
        resolve = pkgutil.resolve_name
        pkgutil.resolve_name = lambda path: resolve("torch:gone" if path in {PATHS} else path)
        import sdpa_graph
        assert all(getattr(sdpa_graph, name) for name in sdpa_graph.__all__)
        ones = torch.ones(1, 1, 4, 8, requires_grad=True)
        sdpa_graph.attention(ones, ones, ones).sum().backward()
        print(round(ones.grad.sum().item()))
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "32\n", done.stderr


def test_a_feature_that_needs_one_names_itself_and_the_version(lose):
    layer = sdpa_graph.Fp8Attention("delayed")
    lose("torch._C:_current_autograd_node")
    message = f"delayed FP8 scaling needs .* torch {re.escape(torch.__version__)} lacks"
    with pytest.raises(NotImplementedError, match=message):
        layer(*randn(3, 1, 2, 9, 16))


@pytest.mark.parametrize(
    "path", [path for path in PATHS if path.startswith("torch._dynamo.") and ":" in path]
)
def test_a_compiled_mod_runs_eagerly_or_says_why_not(path, lose):
    def layer(x):
        return sdpa_graph.attention(x, x, x, score_mod=lambda s, b, h, i, j: s + slopes[h] * j)

    x, slopes = torch.randn(1, 2, 9, 16), torch.rand(2)
    importlib.import_module("sdpa_graph.pytorch.tracing.stand_ins")
    lose(path)
    with pytest.raises(Exception, match=r"mask_mod under torch\.compile needs"):
        torch.compile(layer, backend="eager", fullgraph=True)(x)
    assert torch.equal(torch.compile(layer, backend="eager")(x), layer(x))


def test_no_other_module_names_one():
    private = re.compile(r"\b(torch|aten|forward_ad)(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_")
    folders = [SOURCE.parents[1], *(SOURCE.parents[1] / name for name in ("nodes", "passes"))]
    files = {file for folder in folders for file in folder.rglob("*.py")} - {SOURCE}
    assert [file.name for file in files if private.search(file.read_text())] == []
