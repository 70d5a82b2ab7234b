"""Selects the query from the messages of a conversation."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from agla_vllm.matching.query import (
    is_question,
    names_something,
    refers_to_earlier_subject,
    split_sentences,
)

SYSTEM_ROLES = ("system", "developer")
PERSONA_PATTERN = re.compile(r"\s*you(\sare|['\u2019]re)\b", re.IGNORECASE)
DESCRIPTION_PATTERN = re.compile(
    r"\b(describe|caption|what(\sis|\sare|['\u2019]s)\s(this|these|in)|what\sdo\syou\ssee)\b|描述",
    re.IGNORECASE,
)


def select_query(messages: Iterable[Mapping[str, Any]]) -> str:
    """Return the text of the latest message that matches the first rule that any message does.

    1. A user message that names something or asks for a description, or a system message with a
       question that names something.
    2. A user's question beside media.
    3. A system message.
    4. A user message.

    A system message's statements that start with "You are" are ignored.
    """
    text_by_rule: dict[int, str] = {}
    for message in reversed(list(messages)):
        is_system = message.get("role") in SYSTEM_ROLES
        if not is_system and message.get("role") != "user":
            continue
        text, has_media = _parse_content(message.get("content"))
        if is_system:
            sentences = [s for s in split_sentences(text) if not _is_persona(s)]
            text = "".join(sentences).strip()
            rule = 1 if any(map(names_something, filter(is_question, sentences))) else 3
        elif names_something(text) or any(map(_asks_for_description, split_sentences(text))):
            rule = 1
        else:
            rule = 2 if has_media and is_question(text) else 4
        if rule == 1:
            return text
        if text:
            text_by_rule.setdefault(rule, text)
    return text_by_rule[min(text_by_rule)] if text_by_rule else ""


def _is_persona(sentence: str) -> bool:
    return bool(PERSONA_PATTERN.match(sentence)) and not is_question(sentence)


def _asks_for_description(sentence: str) -> bool:
    return bool(DESCRIPTION_PATTERN.search(sentence)) and not refers_to_earlier_subject(sentence)


def _parse_content(content: Any) -> tuple[str, bool]:
    """Return a message's text, and whether it has a part that is not text."""
    parts = [content] if isinstance(content, str) else list(content or ())
    values = (part if isinstance(part, str) else part.get("text") for part in parts)
    texts = [value for value in values if isinstance(value, str)]
    return " ".join(texts).strip(), len(texts) < len(parts)
