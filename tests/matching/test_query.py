from types import SimpleNamespace

import pytest
import torch

from agla_vllm import make_view
from agla_vllm.config import ViewOptions
from agla_vllm.matching.loading import load_matcher
from agla_vllm.matching.query import MAX_QUERY_CHARS, normalize_query
from agla_vllm.matching.relevance import Relevance
from agla_vllm.matching.views import compute_relevances, create_view
from benchmarks.tiny_models import make_test_image

DOCUMENT = f"Find w1. {'The w2 report has w3 pages. ' * 1430}Where is w4?"
INSTRUCTIONS = [
    " Please answer this question with one word.",
    "\nAnswer the question using a single word or phrase.",
    " Answer with 'yes' or 'no'. Do not explain.",
    "\nAnswer with the option's letter from the given choices directly.",
    "\nWhen the provided information is insufficient, respond with 'Unanswerable'.",
    " Think step by step. Reply in at most 20 words.\nAnswer:",
    " Just say yes or no.",
    " Answer in one word, no punctuation.",
    " 请用一个词回答。",
]


@pytest.mark.parametrize("instruction", INSTRUCTIONS)
def test_instruction_is_removed(instruction):
    for query in ("Is there a dog?", "Find the dog.", "Describe this image.", "有狗吗\uff1f"):
        assert normalize_query(query + instruction) == query
    assert normalize_query(DOCUMENT + instruction) == normalize_query(DOCUMENT)


@pytest.mark.parametrize(
    "query",
    [
        "Which animal is it?\nA. cat\nB. dog",
        "What size is the tin?\nA. small\nB. large\nC. Can\nD. 3",
        "Look closely. Answer whether there is a dog.",
        "This is a kitchen. Reply with the brand of the oven.",
        "Read the receipt. Answer with the total.",
        "Here is a sign. Find the letter.",
        "Here is a quiz. What is the answer?",
        "Look on the left. Is there a dog?",
        "Where is the dog? Answer left or right.",
        "Find the dog, and answer briefly.",
        "Count these:\ncat\ndog",
        "Answer briefly.",
        "",
    ],
)
def test_sentence_that_may_name_the_subject_is_kept(query):
    assert normalize_query(query) == query
    if query:
        assert normalize_query(f"{query}\nAnswer in English.").strip() == query


@pytest.mark.parametrize("fixture_name", ["tiny_siglip", "tiny_blip_vqa"])
def test_instruction_does_not_change_the_view(fixture_name, request):
    image, matcher = make_test_image(0), request.getfixturevalue(fixture_name)
    expected = make_view(image, "w1 w2.", matcher)
    assert make_view(image, "w1 w2. Answer in two letters.", matcher) == expected
    assert make_view(image, "w1 w2. Answer in two w9.", matcher) != expected


def test_long_query_keeps_its_start_and_end():
    query = normalize_query(DOCUMENT)
    assert len(DOCUMENT) > 40_000 and len(query) <= MAX_QUERY_CHARS
    assert query.startswith(DOCUMENT[:250]) and query.endswith(DOCUMENT[-250:])


@pytest.mark.parametrize("fixture_name", ["tiny_siglip", "tiny_blip"])
@pytest.mark.parametrize("separator", [" ", ", ", ".\n"])
def test_long_query_has_a_bounded_number_of_windows(fixture_name, separator, request):
    matcher = load_matcher(request.getfixturevalue(fixture_name), "cpu")
    filler = separator.join(f"w{10 + index % 240}" for index in range(10_000))
    document = f"w1 {filler} w2"
    windows = matcher.tokenize_query(create_view(ViewOptions(), document).query)
    token_ids = {token_id for window in windows for token_id in window}
    assert len(windows) <= 16  # The tiny matchers' windows hold only 11 and 30 words.
    assert set(matcher.tokenizer.convert_tokens_to_ids(["w1", "w2"])) <= token_ids


def test_query_with_an_unpaired_surrogate_is_matched(tiny_blip_vqa):
    assert make_view(make_test_image(0), "w1 \ud83d", tiny_blip_vqa) != make_test_image(0)


@pytest.mark.parametrize(
    ("query", "is_readable"),
    [
        ("图片里有勺子吗\uff1f", False),
        ("图片里有勺子吗\uff1fPlease answer this question with one word.", False),
        ("USER: 图片里有勺子吗\uff1f ASSISTANT:", False),
        ("Есть ли ложка?", False),
        (f"{DOCUMENT} 图片里有勺子吗\uff1f", False),
        (f"{'这是一份很长的报告。' * 99}Is there a spoon?", True),
        ("Gibt es einen Löffel?", True),
        ("What does 出口 mean?", True),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_only_a_multilingual_matcher_reads_a_non_latin_query(query, is_readable):
    for is_multilingual in (False, True):
        matcher = SimpleNamespace(is_multilingual=is_multilingual)
        view = create_view(ViewOptions(), query, matcher=matcher)
        assert view.skip_reason == (None if is_readable or is_multilingual else "query_unreadable")


@pytest.mark.parametrize(
    ("view_name", "query", "skip_reason"),
    [
        ("pixel", "勺子", "query_unreadable"),
        ("zoom", "勺子", "query_unreadable"),
        ("centre", "勺子", None),
        ("noise", "勺子", None),
        ("pixel", "?!", "query_empty"),
        ("zoom", "?!", None),
    ],
)
def test_view_is_the_image_exactly_when_it_is_skipped(view_name, query, skip_reason):
    image, matcher = make_test_image(0), SimpleNamespace(is_multilingual=False)
    view = create_view(ViewOptions(view=view_name), query, matcher=matcher)
    assert view.skip_reason == skip_reason
    is_unchanged = view(image, *compute_relevances([image], view, matcher)) == image
    assert is_unchanged == view.is_identity == bool(skip_reason)


@pytest.mark.parametrize("view_name", ["zoom", "centre"])
def test_crop_with_ratio_zero_is_the_image(view_name):
    image, view = make_test_image(0), create_view(ViewOptions(view=view_name, ratio=0), "w1")
    assert view.is_identity
    assert view(image, Relevance(torch.eye(6), mask_ratio=0.2)).tobytes() == image.tobytes()
