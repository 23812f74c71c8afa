"""A page that is wrong must fail."""

import pytest

from tests.docs.commands import lines
from tests.docs.pages import anchors, links
from tests.docs.running import read


def fenced(info, code):
    return f"```{info}\n{code}\n```\n\n"


@pytest.fixture
def page(tmp_path):
    return tmp_path / "page.md"


def test_blocks_share_a_namespace_and_a_folder(page):
    page.write_text(
        fenced("python", "word = 'attention'")
        + fenced("python", "open('note', 'w').write(word); print(word, id(word))")
        + fenced("text", "attention ...")
        + fenced("python file=show.py", "print(open('../note').read())")
        + fenced("sh", "mkdir inner\ncd inner  # lasts\npython \\\n  ../show.py")
        + fenced("text", "attention")
        + fenced("text", "S = Q Kᵀ")
    )
    assert read(page, page.parent) == (0, "")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (fenced("", "1"), "mark the block"),
        (fenced("py", "1"), "mark the block"),
        (fenced("python skip", "1"), "mark the block"),
        ("Indented:\n\n    1\n", "mark the block"),
        ("<pre>1</pre>\n", "mark the block"),
        ("- In a list:\n\n  ~~~python\n  1 / 0\n  ~~~\n", 'page.md", line 4'),
        (fenced("python", "raise SystemExit"), "page.md:1: the block failed"),
        (fenced("python", "print(1)") + fenced("text", "2"), "it prints:\n1"),
        (fenced("python file=unused.py", "1"), "nothing on the page runs unused.py"),
        (fenced("sh", "false | cat\ntrue"), "`false | cat` exited with 1"),
        (fenced("sh", "pip install '.[nonesuch]'"), "no extra ['nonesuch']"),
        (fenced("json", "{1: 2}"), "JSONDecodeError"),
        (fenced("json", '{"nodes": []}'), "GraphFormatError"),
        (fenced("text", "graph.explain()"), "would not be run"),
        (fenced("text", "$ sdpa-graph bench"), "would not be run"),
    ],
)
def test_a_fault_is_found(page, text, cause):
    page.write_text(text)
    status, printed = read(page, page.parent)
    assert status == 1
    assert cause in printed


def test_only_comments_are_dropped():
    code = "# first\necho 'a # b'\necho c   # it's d\n"
    assert lines(code) == ["echo 'a # b'", "echo c"]


def test_links_in_tables_and_headings_with_code_are_seen(page):
    page.write_text("# `a_b`, CK's\n## A\n## A\n\n| x |\n|---|\n| [y](z.md#a) ![p](q.svg) |\n")
    assert list(anchors(page)) == ["a_b-cks", "a", "a-1"]
    assert list(links(page)) == ["z.md#a", "q.svg"]
