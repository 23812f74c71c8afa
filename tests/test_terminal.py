import pytest

from sdpa_graph.terminal import progress


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_is_drawn_only_on_a_terminal_and_never_among_the_results(
    is_terminal, monkeypatch, capsys
):
    monkeypatch.setattr("rich.console.Console.is_terminal", is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    with progress(2) as start:
        start("[/step]")
        print("result")
    printed = capsys.readouterr()
    assert printed.out == "result\n"
    assert "[/step]" in printed.err if is_terminal else printed.err == ""
