"""Reduces a query to the bounded text that the matcher reads."""

import re
import unicodedata

from agla_vllm.matching.matchers.phrases import extract_phrases

# ruff: noqa: SIM905  # The formatter would put each word of a list on its own line.
MAX_QUERY_CHARS = 512
# Larger than MAX_QUERY_CHARS, so that an instruction does not use up the end of a long query.
MAX_SCANNED_CHARS = 4 * MAX_QUERY_CHARS

# Content words that refer to an earlier message, and so do not say what to locate.
FOLLOW_UP_WORDS = frozenset(
    """
    again ahead awesome big color colors colour colours concise continue cool correct doing
    elaborate else exactly further go going good great hello hi interesting keep large let's like
    look looks made material mean nice ok okay old perfect proceed really say shape size small step
    sure thank thanks that's think try wow wrong yeah
    continúa continuez danke weiter 好 继续 继续说 谢谢 颜色 続けて
    """.split()
)
INSTRUCTION_PATTERN = re.compile(
    r"\b(answer|respond|reply|response|output|explain|explanation|brief|concise|think|thank|say)"
    r"|回答"
)
# Content words that describe the answer if their sentence matches INSTRUCTION_PATTERN.
ANSWER_FORMAT_WORDS = frozenset(
    """
    answers based best carefully characters chinese choice choices concisely english explanation
    false few fewer final first following format french german given information insufficient
    integer japanese json less letter letters number option's options output paragraph possible
    provided punctuation questions reasoning response sentences spanish step-by-step three true two
    unanswerable without
    """.split()
)
PRONOUN_PATTERN = re.compile(r"\bits?\b|它", re.IGNORECASE)
# A determiner, or "there", introduces a new subject: "Is it on a table?"
NEW_SUBJECT_PATTERN = re.compile(
    r"\b(an?|any|her|his|many|my|our|some|the|their|there)\b", re.IGNORECASE
)
POSITION_PATTERN = re.compile(r"\b(left|right)\b")  # Stop words, but the zoom reads them.
# Matches the empty string, so each sentence keeps its trailing whitespace.
SENTENCE_BOUNDARY = re.compile(r"(?<=[.?!]\s)|(?<=[\n\u3002\uff01\uff1f])")
QUESTION_MARKS = ("?", "\uff1f")


def normalize_query(text: str) -> str:
    """Return the start and the end of `text`, without the sentences that only instruct."""
    sentences = split_sentences(text)
    kept_text = "".join(s for s in sentences if not _is_instruction(s)).strip() or sentences[0]
    # JSON can carry an unpaired surrogate, which a tokenizer rejects.
    return _truncate_middle(kept_text, MAX_QUERY_CHARS).encode(errors="replace").decode()


def split_sentences(text: str) -> list[str]:
    """Split at most MAX_SCANNED_CHARS of `text`, from its start and its end, into sentences."""
    return SENTENCE_BOUNDARY.split(_truncate_middle(text, MAX_SCANNED_CHARS))


def names_something(text: str) -> bool:
    """Return whether `text` has a word that a matcher could locate in an image."""
    return any(
        _extract_object_words(s) and not (_is_instruction(s) or refers_to_earlier_subject(s))
        for s in split_sentences(text)
    )


def refers_to_earlier_subject(sentence: str) -> bool:
    return bool(PRONOUN_PATTERN.search(sentence)) and not NEW_SUBJECT_PATTERN.search(sentence)


def is_question(sentence: str) -> bool:
    return sentence.rstrip().endswith(QUESTION_MARKS)


def is_latin_script(text: str) -> bool:
    """Return whether the last question, or else all of `text`, is mostly in Latin letters."""
    if text.isascii():
        return True
    text = next(filter(is_question, reversed(split_sentences(text))), text)
    letters = [character for character in text if character.isalpha()]
    other_letters = [letter for letter in letters if "LATIN" not in unicodedata.name(letter, "")]
    # Counted in UTF-8 bytes, since one Chinese character is equivalent to several letters.
    return len(letters) - len(other_letters) >= len("".join(other_letters).encode())


def _truncate_middle(text: str, max_chars: int) -> str:
    text, part_length = text.strip(), (max_chars - 1) // 2
    return text if len(text) <= max_chars else f"{text[:part_length]}\n{text[-part_length:]}"


def _extract_object_words(sentence: str) -> set[str]:
    words = {word for phrase in extract_phrases(sentence) for word in phrase.split()}
    return words - FOLLOW_UP_WORDS


def _is_instruction(sentence: str) -> bool:
    """Return whether `sentence` says how to answer, and has no word that could be an object."""
    sentence = sentence.lower()
    if not INSTRUCTION_PATTERN.search(sentence) or is_question(sentence):
        return False
    object_words = _extract_object_words(sentence) - ANSWER_FORMAT_WORDS
    return all(map(str.isdigit, object_words)) and not POSITION_PATTERN.search(sentence)
