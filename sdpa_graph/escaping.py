"""Makes a name from a user's file safe to show."""


def printable(text: str) -> str:
    """With escapes such as \\x1b for the characters that a terminal would obey or XML refuse."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
