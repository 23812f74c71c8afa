"""The README and the pages of docs/, parsed as GitHub parses them."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@dataclass(frozen=True)
class Block:
    page: Path
    line: int  # of the opening fence, from 1
    info: str  # what follows that fence
    code: str
    output: str | None  # a `text` block with no prose between it and this one

    @property
    def language(self):
        return self.info.partition(" ")[0]

    @property
    def file_name(self):
        """Of a `python file=NAME` block, which is saved for a later command to run."""
        marked = re.fullmatch(r"python file=(\w+\.py)", self.info)
        return marked and marked[1]

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    """Every block of code. An indented one, or one in HTML, counts as a fence with no language."""
    parsed, found, outputs = tokens(page), [], set()
    for position, token in enumerate(parsed):
        is_html = token.type == "html_block" and "<pre" in token.content
        if (token.type in ("fence", "code_block") or is_html) and position not in outputs:
            info, output = token.info.strip(), None
            for after in parsed[position + 1 : position + 2]:
                if info in ("python", "sh") and (after.type, after.info) == ("fence", "text"):
                    output = after.content
                    outputs.add(position + 1)
            found.append(Block(page, token.map[0] + 1, info, token.content, output))
    return found


def links(page):
    """The targets of links and images."""
    for token in tokens(page):
        for child in token.children or ():
            if target := child.attrs.get("href") or child.attrs.get("src"):
                yield target


def anchors(page):
    """GitHub's name for each heading. A repeated one gets a number."""
    parsed, counts = tokens(page), Counter()
    for position, token in enumerate(parsed):
        if token.type == "heading_open":
            title = "".join(child.content for child in parsed[position + 1].children)
            name = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            yield f"{name}-{counts[name]}" if counts[name] else name
            counts[name] += 1
