"""Extracts a query's content phrases, dropping English and Chinese function words."""

import itertools
import re

# ruff: noqa: SIM905  # The formatter would put each word of a list on its own line.
STOP_WORDS = frozenset(
    """
    a about above after all also am an and another any anything are aren't as at be been before
    behind being below beside between both but by can can't could did do does doesn't don't each
    either for from had has have he her here him his how i if in inside into is isn't it it's its
    just many may me might more most much must my near neither next no nor not of off on one only
    onto or other our out over please she should so some something than that the their them then
    there there's these they this those to too under up us very was we were what what's when where
    whether which while who whose why will with would yes you your

    answer appear appears brief briefly caption contain contains count depicted describe
    description detail detailed details directly explain give image images kind left located
    number option photo photograph photos phrase picture pictures present provide question reply
    respond right scene see seen sentence short show shown shows side single tell total type use
    using visible word words write
    """.split()
)
# Stop words that are content words after a determiner: "a can", but not "the image".
AMBIGUOUS_NOUNS = frozenset(
    "can caption number photo photograph photos picture pictures present".split()
)
DETERMINERS = ("a", "an", "any", "many")
# Chinese has no spaces, so lookarounds exclude the common nouns that contain a function word.
CHINESE_STOP_PATTERN = re.compile(
    r"(这[张幅])?((图片|图像|照片)[里中上]?面?|(图|画面)[里中]面?)|用?一(个词|句话)|一下|"
    r"(这|那|哪|一|多少|(?<!茶)几)[个只张条辆些]|有没有|是不是|是否|还是|或者?否?|为?什么|多少|"
    r"哪[里儿]|(?<!\w)(请问?|这|那)|描述|详细|回答|问题|有(?![轨机])|的(?!士)|和(?![服尚])|[是在它吗呢]"
)
KANA_PATTERN = re.compile(r"[\u3040-\u30ff]")  # Japanese uses the same characters in other words.
FULL_WIDTH_PUNCTUATION_PATTERN = re.compile(
    r"[\u3001\u3002\uff01\uff08\uff09\uff0c\uff1a\uff1b\uff1f]"
)


def extract_phrases(query: str) -> list[str]:
    """Return the distinct word sequences between stop words and punctuation.

    A query in another language is split at punctuation only. Dropping German function words
    does not improve SigLIP 2's relevance.
    """
    text = FULL_WIDTH_PUNCTUATION_PATTERN.sub(",", query.lower().replace("\u2019", "'"))
    if not KANA_PATTERN.search(text):
        text = CHINESE_STOP_PATTERN.sub(",", text)
    words = re.findall(r"[^\s.,;:!?()\"*/]+|[.,;:!?()\n]", text)
    words = [word.strip("'\u2018\u201c\u201d") for word in words]
    pairs = itertools.pairwise(["", *words])
    groups = itertools.groupby(pairs, key=lambda pair: _is_content_word(*pair))
    phrases = (" ".join(word for _, word in group) for is_content, group in groups if is_content)
    return list(dict.fromkeys(phrases))


def _is_content_word(previous_word: str, word: str) -> bool:
    if word in AMBIGUOUS_NOUNS and previous_word in DETERMINERS:
        return True
    if (previous_word, word) == ("the", "total"):  # But not "in total".
        return True
    return word not in STOP_WORDS and any(character.isalnum() for character in word)
