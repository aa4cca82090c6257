"""Shows a run's records: `status` step by step, and `curves` as a `terminal` table, a `spreadsheet` or a `page`."""


def printable(text: str) -> str:
    """Escape non-printable characters, such as terminal escapes, direction overrides and lone surrogates."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
