"""Each family's tokens equal its oracle's, lazy and eager, and the view changed some of them."""

import numpy as np
import pytest

from tests.support.families import FAMILIES
from tests.support.model_harness import make_image_sets, make_test_video

# InstructBLIP and Qwen3-VL also run by default, in separate files.
DEFAULT_CASES = [("gemma3", "two_images"), ("gemma3", "zoom")]


def make_sine_wave(frequency):
    return np.sin(frequency * np.arange(8000, dtype=np.float32))


MEDIA = {
    "one_image": make_image_sets(1),
    "two_images": make_image_sets(2),
    "video": [{"video": [make_test_video(10 * i)]} for i in range(3)],
    "audio_and_image": [
        {"audio": [make_sine_wave(0.1 + i)], **media} for i, media in enumerate(make_image_sets(1))
    ],
}


def get_supported_cases(placeholders):
    return [case for case, (media, *_) in MEDIA.items() if media.keys() <= placeholders.keys()]


def make_mixed_media(placeholders):
    """Return one image, two images, and video or audio if `placeholders` has that modality."""
    cases = "one_image", "two_images", get_supported_cases(placeholders)[-1]
    return [MEDIA[case][index] for index, case in enumerate(cases)]


# One test function runs every case of a family, so that they share its engine.
MATRIX = [
    pytest.param(name, case, marks=[pytest.mark.slow] * ((name, case) not in DEFAULT_CASES))
    for name, family in FAMILIES.items()
    for case in (*get_supported_cases(family.placeholders), "zoom")
    if name != "instructblip"
]


@pytest.mark.parametrize(("harness", "case"), MATRIX, indirect=["harness"])
def test_tokens_equal_the_oracle(harness, case):
    if case == "zoom":
        cases = harness.make_cases(make_mixed_media(harness.placeholders), "zoom")
        harness.assert_resized_views_are_accepted(MEDIA["two_images"][0])
    else:
        cases = harness.make_cases(MEDIA[case])
    harness.assert_outputs_equal(*cases)


@pytest.mark.slow
@pytest.mark.parametrize("harness", ["qwen2_5_omni"], indirect=True)
def test_both_members_get_the_audio_that_was_sent_whatever_its_uuid(harness):
    requests, expected = harness.make_cases(MEDIA["audio_and_image"])
    for request, _ in requests:
        request["multi_modal_uuids"] = {"audio": ["same"]}
    harness.llm.reset_mm_cache()
    harness.assert_outputs_equal(requests, expected)


@pytest.mark.slow
@pytest.mark.parametrize("harness", ["qwen2_5_vl"], indirect=True)
def test_the_same_frames_at_another_fps_share_no_kv_block(harness):
    """Here fps changes positions but no token id, so only a view's mm_hash distinguishes them."""
    for fps in (4.0, 30.0):
        harness.assert_outputs_equal(
            *harness.make_cases([{"video": [make_test_video(i, fps)]} for i in range(3)])
        )
