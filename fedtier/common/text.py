"""Text that came from a user or a node, made safe and short enough to print."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Control characters are spelt out, so it can neither steer the terminal nor start a line of its own."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def first_few(texts: Sequence[str], most: int = 5) -> str:
    """The first texts, and the number of the others."""
    return ", ".join(texts[:most]) + f" and {len(texts) - most:,} more" * (len(texts) > most)
