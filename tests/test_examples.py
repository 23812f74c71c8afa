"""The scripts in examples/."""

import re

import pytest
import torch
import typer
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, PreTrainedTokenizerFast

import sdpa_graph
from examples import capture_attention, check_capture, fp8_attention
from sdpa_graph.bench.entrants import graph as graph_entrant

SIZES = {"vocab_size": 8, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = LlamaConfig(**SIZES, num_key_value_heads=2, intermediate_size=32)
GPT2 = GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0)


def random_model(config):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config).eval()


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    random_model(LLAMA).save_pretrained(folder)
    words = ["?", "the", "of", "object", "is", "a", ".", ","]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def capture(model_folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("capture") / "capture.safetensors"
    capture_attention.main(path, model_folder, tokens=70, layer=[1])
    return path


def table_rows(text):
    return [line.split() for line in text.splitlines() if re.search(r"-(fwd|bwd) ", line)]


def test_main_job(capsys):
    fp8_attention.main()
    printed = capsys.readouterr().out
    assert "bwd_dq_dk_dv" in printed
    assert ("compiled for sm_90" in printed) != torch.cuda.is_available()
    assert 0.02 < float(re.search(r"\n  dQ +(\S+)", printed)[1]) < 0.08


def test_main_job_fails_on_a_wrong_result(monkeypatch):
    def run_and_spoil_dk(graph, inputs):
        outputs = sdpa_graph.from_json(graph.to_json(), backend="reference")(**inputs)
        if "dK" in outputs:
            outputs["dK"].view(torch.uint8)[:, 0] = 0
        return outputs

    monkeypatch.setattr(fp8_attention, "run", run_and_spoil_dk)
    with pytest.raises(SystemExit, match=r"^wrong: dK$"):
        fp8_attention.main()


@pytest.mark.parametrize(
    ("config", "projection"),
    [(LLAMA, "model.layers.1.self_attn.o_proj"), (GPT2, "transformer.h.1.attn.c_proj")],
    ids=["llama", "gpt2"],
)
def test_capture_holds_what_the_unmodified_model_computes(config, projection):
    model, seen = random_model(config), []
    token_ids = torch.randint(8, (1, 20))
    model.get_submodule(projection).register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    loss = model(token_ids, labels=token_ids).loss
    o, dO = seen[0], torch.autograd.grad(loss, seen[0])[0]

    tensors, metadata = capture_attention.capture(model, token_ids, {0, 1})
    q, k, v = (tensors[f"1.{port}"].float() for port in "qkv")
    captured_o = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, scale=float(metadata["1.attn_scale"]), enable_gqa=True
    )
    for got, want in ((captured_o, o), (tensors["1.dO"], dO)):
        assert (got.transpose(1, 2).flatten(2) - want).norm() < 0.004 * want.norm()


def test_capture_writes_the_chosen_layers(capture):
    assert {name: tuple(x.shape) for name, x in load_file(capture).items()} == {
        "1.q": (1, 4, 70, 16),
        "1.k": (1, 2, 70, 16),
        "1.v": (1, 2, 70, 16),
        "1.dO": (1, 4, 70, 16),
    }


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"layer": [2]}, "has 2 layers"),
        ({"tokens": 5000}, "takes 2048 tokens"),
        ({"tokens": 4}, "text has 3 tokens"),
    ],
)
def test_capture_refuses_what_is_not_there(model_folder, tmp_path, options, cause):
    text = tmp_path / "text.txt"
    text.write_text("the object is")
    with pytest.raises(typer.BadParameter, match=cause):
        capture_attention.main(tmp_path / "out", model_folder, text, **options)


def test_generated_kernels_are_as_accurate_as_the_reference_on_a_capture(capture, capsys):
    check_capture.main(capture, backend="reference")
    reference = table_rows(capsys.readouterr().out)
    check_capture.main(capture, backend="interpreter")
    printed = capsys.readouterr().out
    rows = table_rows(printed)
    assert [row[2:4] for row in rows] == [["portable", x] for x in ("o", "dQ", "dK", "dV")] * 2
    errors = [float(row[4]) for row in rows]
    assert errors == pytest.approx([float(row[4]) for row in reference], rel=0.05)
    assert errors[0] < 0.004
    assert "cuDNN did not run" in printed


def test_padding_the_heads_for_cudnn_changes_no_error(capture, capsys):
    layers = check_capture.read_layers(capture, "cuda" if torch.cuda.is_available() else "cpu")
    assert check_capture.compare(layers, "reference", lambda _: graph_entrant)
    ratios = [float(row[-1]) for row in table_rows(capsys.readouterr().out)]
    assert ratios == pytest.approx([1.0] * 8, abs=0.002)


def test_block_scaling_errs_less_than_current_scaling_on_a_capture(capture, capsys):
    assert check_capture.compare_recipes(check_capture.read_layers(capture, "cpu"), "reference")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    block, current, ratio = ([*map(float, row[2:])] for row in rows if row[:1] == ["all"])
    assert ratio == pytest.approx([x / y for x, y in zip(block, current, strict=True)], rel=0.05)
    assert max(ratio[1:]) < 1


def test_a_file_that_is_not_a_capture_is_refused(tmp_path):
    save_file({"weight": torch.zeros(1)}, tmp_path / "weights")
    with pytest.raises(typer.BadParameter, match="holds no captured layer"):
        check_capture.main(tmp_path / "weights")
    (tmp_path / "text").write_text("not tensors")
    with pytest.raises(typer.BadParameter, match="header"):
        check_capture.main(tmp_path / "text")
