"""Describes an error for the log, without quoting a prompt or pixels."""

import re
from collections.abc import Iterable

MAX_MESSAGE_CHARS = 400
MIN_QUOTED_WORDS = 3  # A run of this many words that also occurs in a prompt is a quotation.
REDACTED = "<redacted>"
DATA_PATTERN = re.compile(
    r"""
    (?<!\w)(['"])(?!\w+_\w+\1).*?(?:\1(?!\w)|$)  # A string literal, unless it is a field name.
    | \b(?:tensor|array)\(.*  # An array's values.
    | (?:-?\d[\d.e-]*,\s*){8,}  # A list of token ids.
    """,
    re.VERBOSE | re.DOTALL,
)


def redact_message(message: str, private_texts: Iterable[str]) -> str:
    """Return `message` without literals, arrays, and quotations of `private_texts`."""
    words = DATA_PATTERN.sub(REDACTED, message[:MAX_MESSAGE_CHARS]).split()
    is_private = [False] * len(words)
    for text in private_texts:
        text_words = text.split()
        length, text = min(len(text_words), MIN_QUOTED_WORDS), " ".join(text_words)
        for start in range(len(words) - length + 1) if length else ():
            phrase = " ".join(words[start : start + length])
            if text in phrase or (length == MIN_QUOTED_WORDS and phrase.strip(".,:()") in text):
                is_private[start : start + length] = [True] * length
    redacted = " ".join(REDACTED if flag else w for w, flag in zip(words, is_private, strict=True))
    return re.sub(f"{REDACTED}( {REDACTED})+", REDACTED, redacted)
