"""Names that come from users' files, kept as text wherever they are shown."""


def printable(text: str) -> str:
    """On one line, with escapes in place of whatever a terminal would obey or hide."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
