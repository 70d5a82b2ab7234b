import pytest

from agla_vllm.utils.redaction import redact_message

PRIVATE_TEXTS = ["salary", "User: what is my account number, Jo? Assistant:"]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("shape '[1, 2]' is invalid for size 3", "shape <redacted> is invalid for size 3"),
        ("height 50 must be a multiple of 28", "height 50 must be a multiple of 28"),
        ("missing 'image_grid_thw'", "missing 'image_grid_thw'"),
        ("cannot read salary.", "cannot read <redacted>"),
        ("bad text: is my account number, Jo? (at 3)", "bad text: <redacted> (at 3)"),
        ("got [Query(text='another client')]", "got [Query(text=<redacted>)]"),
        ("got tensor([[1., 2.],\n [3., 4.]])", "got <redacted>"),
        (f"ids {list(range(20))}", "ids [<redacted>19]"),
        ("it isn't \"a quote that is cut off", "it isn't <redacted>"),
    ],
)
def test_a_message_keeps_its_cause_and_loses_its_data(message, expected):
    assert redact_message(message, [*PRIVATE_TEXTS, ""]) == expected
