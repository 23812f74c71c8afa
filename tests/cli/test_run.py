import pytest
import torch
from safetensors.torch import load_file, save_file

from sdpa_graph import data_type, reduction_mode
from sdpa_graph.backends.triton.interpreter import InterpretedExecutable
from tests.cli.running import DUMPS, cli
from tests.frontend.graphs import METHODS, attention, doubling, new_graph


@pytest.fixture
def run(saved, tmp_path):
    """Runs a graph on the given tensors, and returns the result and the outputs' file."""

    def run_graph(graph, options="--backend reference", **tensors):
        save_file(tensors, tmp_path / "x.safetensors")
        files = "--inputs", tmp_path / "x.safetensors", "-o", tmp_path / "y.safetensors"
        result = cli("run", saved(graph), options, *files)
        return result, load_file(files[-1]) if files[-1].exists() else None

    return run_graph


def packed():
    """Attention over two packed sequences of at most 4 rows."""
    graph = new_graph(data_type.HALF)
    offsets = graph.tensor((3,), data_type=data_type.INT32, name="offsets")
    lengths = graph.tensor((2, 1, 1, 1), data_type=data_type.INT32, name="lengths")
    x = graph.tensor((2, 1, 4, 8), (0, 8, 8, 1), ragged_offset=offsets, name="x")
    o, _ = graph.sdpa(
        *(x, x, x, True),
        use_padding_mask=True,
        seq_len_q=lengths,
        seq_len_kv=lengths,
        max_total_seq_len_q=6,
    )
    o.set_output(True).set_name("o").set_stride((0, 8, 8, 1)).set_ragged_offset(offsets)
    return graph


def packed_inputs(lengths=(3, 2), offsets=(0, 24, 40)):
    numbers = {"lengths": lengths, "offsets": offsets}
    tensors = {name: torch.tensor(x, dtype=torch.int32) for name, x in numbers.items() if x}
    return tensors | {"x": torch.randn(5, 1, 8).half()}


def test_files_hold_tensors_by_dim_whatever_the_strides(run):
    graph, x, y = doubling()
    x.set_stride((1, 6))
    y.set_stride((20, 2))
    values = torch.randn(4, 8)
    result, outputs = run(graph, x=values)
    assert result.exit_code == 0
    torch.testing.assert_close(outputs, {"y": 2 * values})


def test_ragged_tensors_are_flat_and_sized_by_their_offsets(run):
    tensors = packed_inputs()
    result, outputs = run(packed(), **tensors)
    assert result.exit_code == 0, result.output
    exact = [(x @ x.T).softmax(-1) @ x for x in tensors["x"][:, 0].float().split((3, 2))]
    torch.testing.assert_close(outputs["o"].float(), torch.cat(exact).flatten(), atol=5e-3, rtol=0)


def test_a_seed_fixes_the_inputs_and_saved_inputs_give_the_same_outputs(saved, tmp_path):
    path, inputs = saved(attention("sdpa_fp8_backward")[0]), tmp_path / "inputs"

    def outputs(*options):
        assert cli("run --backend reference -o", tmp_path / "y", path, *options).exit_code == 0
        return (tmp_path / "y").read_bytes()

    first = outputs("--seed 5 --save-inputs", inputs)
    assert first == outputs("--seed 5") == outputs("--inputs", inputs) != outputs("--seed 6")


def test_an_expanded_graph_takes_the_original_s_inputs_and_draws_no_lengths(saved, tmp_path):
    x, y, again = (tmp_path / name for name in ("x", "y", "again"))
    expanded = saved(packed(), expanded=True)
    assert cli("run", saved(packed()), "--save-inputs", x, "-o", y).exit_code == 0
    assert cli("run", expanded, "--inputs", x, "-o", again).exit_code == 0
    assert y.read_bytes() == again.read_bytes()
    assert "give offsets, lengths in --inputs" in cli("run", expanded).stderr
    only_floats = cli("run", saved(doubling()[0], expanded=True))
    assert (only_floats.exit_code, only_floats.stderr[:8]) == (0, "warning:")


def test_tensors_that_share_a_name_go_by_uid(run):
    graph, _, y = doubling()
    y.set_name("x")
    _, outputs = run(graph, uid_0=torch.ones(4, 8))
    assert outputs["uid_7"].eq(2).all()


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"z": torch.ones(1)}, "no input 'z'; it has x"),
        ({"x": torch.ones(8, 4)}, "'x' has shape (8, 4), but is declared with dim (4, 8)"),
        ({"x": torch.ones(4, 8).half()}, "'x' has dtype torch.float16"),
        ({"x": torch.ones(4, 8).short()}, "'x' has dtype I16"),
        ({"x": torch.ones(0, 8)}, "'x' has shape (0, 8)"),
        ({"x": torch.randn(4, 8)}, "unequal elements in one place"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(run, tensors, cause):
    graph, x, _ = doubling()
    x.set_stride((0, 1))
    result, outputs = run(graph, **tensors)
    assert (result.exit_code, outputs) == (2, None)
    assert "x.safetensors: " in result.stderr
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("numbers", "cause"),
    [
        ({"lengths": (5, 0)}, "a length of 5, outside 0 to 4"),
        ({"lengths": (-1, 2)}, "a length of -1"),
        ({"lengths": (4, 4)}, "add up to 8, but max_total_seq_len_q is 6"),
        ({"offsets": (0, 32, 48)}, "'x' has 40 elements, but its offsets and lengths reach 48"),
        ({"offsets": (-8, 24, 40)}, "starts at element -8"),
        ({"offsets": (0, 20, 40)}, "no multiple of 8"),
        ({"offsets": None}, "'x' is ragged, so it needs offsets too"),
    ],
)
def test_numbers_that_would_lead_a_kernel_astray_are_refused(run, numbers, cause):
    result, outputs = run(packed(), **packed_inputs(**numbers))
    assert (result.exit_code, outputs) == (2, None)
    assert cause in result.stderr


def test_other_files_are_refused_and_left_alone(saved, tmp_path):
    path, other = saved(doubling()[0]), tmp_path / "other"
    assert "other: No such file" in cli("run", path, "--inputs", other).stderr
    other.write_text("no tensors here")
    assert "other: not a safetensors file" in cli("run", path, "--inputs", other).stderr
    assert cli("run", path, "--inputs", other, "-o", other).exit_code == 2
    assert other.read_text() == "no tensors here"


def test_scores_that_cannot_fit_in_memory_are_refused(run):
    result, _ = run(attention(dim=(1, 1, 10**6, 1))[0])
    assert result.exit_code == 1
    assert "needs over 16 TB for the scores" in result.stderr


def test_check_holds_the_kernels_to_the_reference(run, monkeypatch):
    graph = attention("sdpa_backward", (1, 1, 16, 16))[0]
    result, _ = run(graph, "--check --backend interpreter")
    assert (result.exit_code, result.stdout.count(" ok")) == (0, 3)
    monkeypatch.setattr(InterpretedExecutable, "run", lambda *_: None)
    result, outputs = run(graph, "--check --backend interpreter")
    assert (result.exit_code, result.stdout.count("FAILED")) == (1, 3)
    assert len(outputs) == 3


def test_check_allows_for_the_rounding_of_a_coarse_softmax(run):
    graph = new_graph(data_type.FLOAT)
    s, v = graph.tensor((1, 1, 9, 16)) @ graph.tensor((1, 1, 16, 70)), graph.tensor((1, 1, 70, 16))

    def of_rows(x, mode):
        return graph.reduction(x, mode).set_dim((1, 1, 9, 1))

    e = graph.coarse_exp(s - of_rows(s, reduction_mode.MAX))
    ((e @ v) / of_rows(e, reduction_mode.ADD)).set_output(True)
    result, _ = run(graph, "--check --backend interpreter")
    assert (result.exit_code, result.stdout.split()[-2:]) == (0, ["0.08", "ok"])


def test_check_takes_a_residual_of_stats_for_a_factor(run):
    graph = new_graph(data_type.HALF)
    q, k, v = (graph.tensor((1, 1, 40, 16)) for _ in "qkv")
    residual = graph.tensor((1, 1, 40, 1), data_type=data_type.FLOAT).set_output(True)
    for result in graph.sdpa(q, k, v, generate_stats=True, stats_residual=residual):
        result.set_output(True)
    result, _ = run(graph, "--check --backend interpreter")
    assert (result.exit_code, result.stdout.count(" ok")) == (0, 3)


def test_check_never_compares_the_reference_with_itself(run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert run(doubling()[0], "--check --backend reference")[0].exit_code == 2
    assert "interpreter" in run(doubling()[0], "--check")[0].stdout
    assert "needs a GPU" in run(doubling()[0], "--backend triton")[0].stderr


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_each_attention_node_passes_the_check_on_a_gpu(run, method):
    options = {"attn_scale": 0.125, "use_causal_mask": True}
    result, _ = run(attention(method, (2, 4, 200, 64), options)[0], "--check")
    assert result.exit_code == 0, result.output
    assert "the triton back end" in result.stdout


@pytest.mark.gpu
@pytest.mark.parametrize("dump", ["2.0/ragged.json", "2.0/backward.json"])
def test_a_dump_passes_the_check_on_a_gpu(dump):
    result = cli("run --check", DUMPS / dump)
    assert result.exit_code == 0, result.output
