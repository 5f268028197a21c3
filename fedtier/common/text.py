"""Text that came from a user or a node, made safe to print."""


def printable(text: str) -> str:
    """Control characters are spelt out, so it can neither steer the terminal nor start a line of its own."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
