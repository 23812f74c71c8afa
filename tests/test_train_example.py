"""examples/train_gpt.py."""

import json
import math
from pydoc_data.topics import topics
from xml.etree import ElementTree

import pytest
import typer

from examples import train_gpt

TINY = {"batch": 4, "context": 32, "layers": 1, "heads": 1, "head_size": 32}


def runs_in(folder):
    return json.loads((folder / "losses.json").read_text())["runs"]


def test_every_attention_trains_a_tiny_model_alike(tmp_path, capsys):
    text = tmp_path / "text"
    text.write_text(topics["types"], encoding="utf-8")
    train_gpt.main(tmp_path, text, steps=20, learning_rate=0.01, **TINY)

    runs, printed = runs_in(tmp_path), capsys.readouterr().out
    labels = set(ElementTree.parse(tmp_path / "losses.svg").getroot().itertext())
    assert list(runs) == list(train_gpt.ATTENTIONS)
    for name, run in runs.items():
        assert name in labels
        assert f"{run['held_out_loss']:.4f}" in printed
        assert run["held_out_loss"] < 0.7 * math.log(256)
        if name != "none":
            assert run["losses"] == pytest.approx(runs["pytorch"]["losses"], rel=0.01)
    assert runs["fp8-current"]["losses"] != runs["bf16"]["losses"]


def test_held_out_text_is_never_trained_on():
    settings = train_gpt.Settings(steps=100, learning_rate=0, seed=0, **TINY)
    text = b"".join(bytes([n]) * 33 for n in range(100))
    training, held_out = (
        {byte for batch in batches for byte in batch.flatten().tolist()}
        for batches in train_gpt.batches_of(text, settings)
    )
    assert held_out == set(range(0, 100, 20))
    assert training == set(range(100)) - held_out


def test_bad_arguments(tmp_path):
    (tmp_path / "short").write_text("too short")
    with pytest.raises(typer.BadParameter, match="it has 9 bytes"):
        train_gpt.main(tmp_path, tmp_path / "short")
    with pytest.raises(typer.BadParameter, match="'fp4' is not one of"):
        train_gpt.main(tmp_path, attention=["fp4"])
