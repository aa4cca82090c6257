"""Prepares users' text and large numbers for display."""


def printable(text: str) -> str:
    """Escape non-printable characters, such as terminal escapes, direction overrides and lone surrogates."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def abbreviated(number: int) -> str:
    """Such as 950, 12k or 1.25B."""
    for unit, size in (("T", 10**12), ("B", 10**9), ("M", 10**6), ("k", 10**3)):
        if number >= size:
            return f"{number / size:.4g}{unit}"
    return str(number)
