"""The manual describes everything that is public, and its links lead somewhere."""

import inspect
import re
from urllib.parse import unquote, urlsplit

import pytest
import torch
import typer

import sdpa_graph as sg
from sdpa_graph.bench.ck.flags import FLAGS
from sdpa_graph.cli import app
from sdpa_graph.serialization import limits
from tests.docs.pages import PAGES, ROOT, anchors, links
from tests.frontend.graphs import METHODS


def text_of(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def callables_of(public):
    """A function, or the constructor and the methods that a class itself defines."""
    if not inspect.isclass(public):
        return {public.__name__: public}
    members = vars(public).items()
    return {name: x for name, x in members if name == "__init__" or name[0] != "_"}


def test_the_manual_has_every_public_name():
    words = set(re.findall(r"\w+", " ".join(page.read_text(encoding="utf-8") for page in PAGES)))
    names = {name for cls in (sg.pygraph, sg.tensor) for name in dir(cls) if name[0] != "_"}
    functions = [getattr(sg.pygraph, method) for method in METHODS]
    for public in (getattr(sg, name) for name in sg.__all__):
        if getattr(public, "__module__", "").startswith("sdpa_graph.pytorch"):
            names |= callables_of(public).keys() - dir(torch.nn.Module)
            functions += filter(callable, callables_of(public).values())
    arguments = (inspect.signature(function).parameters for function in functions)
    missing = names.union(sg.__all__, *arguments) - words - {"self"}
    assert not missing, ", ".join(sorted(missing))


def test_every_option_and_flag_is_described():
    manual = text_of("cli.md") + text_of("bench.md")
    for command in typer.main.get_command(app).commands.values():
        for option in command.params:
            is_the_race_s = "race" in str(option.rich_help_panel)
            if option.param_type_name == "option" and not is_the_race_s:
                assert any(spelling in manual for spelling in option.opts), option.opts
    for name, flag in FLAGS.items():
        assert f"-{name}={flag['text']}" in manual


def test_every_limit_of_a_saved_graph_is_stated():
    stated = re.findall(r"\| ([\d,]+)( MiB)? \|\n", text_of("json.md").partition("## Limits")[2])
    numbers = [int(number.replace(",", "")) << (20 * bool(unit)) for number, unit in stated]
    assert numbers == [limit for name, limit in vars(limits).items() if name.startswith("MAX_")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for link in links(page):
        parts = urlsplit(link)
        if not parts.scheme:
            target = page.parent / unquote(parts.path) if parts.path else page
            assert target.exists(), link
            assert not parts.fragment or unquote(parts.fragment) in set(anchors(target)), link


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert set(others) - {ROOT / urlsplit(link).path for link in links(readme)} == set()
