import pytest

from agla_vllm.matching.matchers.phrases import extract_phrases


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("Is there a fire hydrant in the image? Answer with one word.", ["fire hydrant"]),
        ("Is the RED cup to the left or the right of the t-shirt?", ["red cup", "t-shirt"]),
        ("What\u2019s here: cats,\r\ndogs or cats?", ["cats", "dogs"]),
        ("Describe this image in detail.", []),
        ("Is there a can or a picture in the picture?", ["can", "picture"]),
        ("क्या तस्वीर में कुत्ता है?", ["क्या तस्वीर में कुत्ता है"]),
        ("Gibt es einen Löffel?", ["gibt es einen löffel"]),
        ("Is there a 'dog'? Say 'yes' or 'no'.", ["dog", "say"]),
        ("What is the total? How many cats in total?", ["total", "cats"]),
        ("图片里有勺子吗\uff1f", ["勺子"]),
        ("请问这张图中有几只猫和一个茶几\uff1f", ["猫", "茶几"]),
        ("有没有的士、有轨电车或申请表\uff1f", ["的士", "有轨电车", "申请表"]),
        ("请详细描述这张图片。", []),
        ("有名な目的地はどこ\uff1f", ["有名な目的地はどこ"]),
    ],
)
def test_extract_phrases_drops_stop_words_and_punctuation(query, expected):
    assert extract_phrases(query) == expected
