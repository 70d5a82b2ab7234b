"""Video, on a family that writes each frame's time into its prompt."""

import base64

import cv2
import numpy as np
import pytest
from PIL import Image
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.media import MediaConnector

from agla_vllm.frontend import input_processor, view_renderer, view_scheduler
from agla_vllm.matching.matchers.base import Matcher
from benchmarks.tiny_models import make_test_image
from tests.support.engines import get_token_ids, make_params
from tests.support.model_harness import QUERY, make_test_video, make_views

pytestmark = pytest.mark.parametrize("harness", ["qwen3_vl"], indirect=True, scope="module")
MAX_TOKENS = 10
LOW_BETA_OPTIONS = {"agla_beta": 0.1, "agla_query": QUERY}


def generate_tokens(harness, media, prompt_fields=None, **options):
    request = {
        "prompt": harness.make_prompt_text(media),
        "multi_modal_data": media,
        **(prompt_fields or {}),
    }
    (output,) = harness.llm.generate(
        request, make_params(MAX_TOKENS, **LOW_BETA_OPTIONS | options), use_tqdm=False
    )
    return get_token_ids(output)


def get_expected_tokens(harness, media, view="pixel"):
    views = make_views(media, harness.matcher, view)
    result = harness.oracle.decode_greedy(
        harness.make_prompt_text(media), media, views, MAX_TOKENS, 2, 0.1
    )
    assert result.num_changed_tokens
    return result.tokens


def test_a_sibling_keeps_the_metadata_of_its_video(harness):
    slow, fast = ({"video": [make_test_video(1, fps)]} for fps in (4.0, 30.0))
    assert (
        generate_tokens(harness, slow)
        == get_expected_tokens(harness, slow)
        != get_expected_tokens(harness, fast)
    )
    assert generate_tokens(harness, fast) == get_expected_tokens(harness, fast)


@pytest.mark.parametrize("view", ["pixel", "zoom"])
def test_each_frame_and_image_of_a_request_gets_its_own_view(harness, view):
    media = {"video": [make_test_video(20), make_test_video(30)], "image": [make_test_image(3)]}
    assert generate_tokens(harness, media, agla_view=view) == get_expected_tokens(
        harness, media, view
    )


@pytest.fixture
def batch_sizes(monkeypatch):
    """The number of images in each of the matcher's batches."""
    batch_sizes, encode_images = [], Matcher.encode_images

    def record_batch_size(self, pixel_values):
        batch_sizes.append(len(pixel_values))
        return encode_images(self, pixel_values)

    monkeypatch.setattr(Matcher, "encode_images", record_batch_size)
    return batch_sizes


def test_frames_share_one_matcher_batch(harness, batch_sizes):
    generate_tokens(harness, {"video": [make_test_video(40)]}, agla_pairing="eager")
    assert batch_sizes == [4]


def test_a_video_may_span_batches(harness, batch_sizes, monkeypatch):
    monkeypatch.setattr(view_scheduler, "MAX_BATCH_SIZE", 3)
    media = {"video": [make_test_video(44), make_test_video(48)]}
    token_ids = generate_tokens(harness, media)
    assert batch_sizes == [3, 3, 2]
    assert token_ids == get_expected_tokens(harness, media)


def test_frames_may_be_pil_images(harness):
    frames, metadata = make_test_video(50)
    media = {"video": [(list(map(Image.fromarray, frames)), metadata)]}
    assert generate_tokens(harness, media) == get_expected_tokens(
        harness, {"video": [(frames, metadata)]}
    )


def test_a_video_file_in_a_chat_equals_the_oracle(harness, tmp_path):
    video_path = tmp_path / "a.mp4"
    writer = cv2.VideoWriter(str(video_path), cv2.VideoWriter_fourcc(*"mp4v"), 2, (64, 32))
    for frame in make_test_video(60)[0]:
        writer.write(frame)
    writer.release()
    url = f"data:video/mp4;base64,{base64.b64encode(video_path.read_bytes()).decode()}"
    parts = [{"type": "video_url", "video_url": {"url": url}}, {"type": "text", "text": QUERY}]
    (output,) = harness.llm.chat(
        [{"role": "user", "content": parts}],
        make_params(MAX_TOKENS, agla_beta=0.1),
        chat_template=harness.make_prompt_text({"video": [None]}),
    )
    frames, metadata = MediaConnector().fetch_video(url)
    assert get_token_ids(output) == get_expected_tokens(harness, {"video": [(frames, metadata)]})


def test_a_uuid_resolves_to_a_video_until_it_is_ambiguous(harness):
    first, second = ({"video": [make_test_video(seed)]} for seed in (70, 80))
    uuid_fields = {"multi_modal_uuids": {"video": ["video-id"]}}
    assert generate_tokens(harness, first, uuid_fields) == generate_tokens(
        harness, {"video": [None]}, uuid_fields
    )
    assert generate_tokens(harness, second, uuid_fields) == get_expected_tokens(harness, second)
    with pytest.raises(VLLMValidationError, match="uuid alone"):
        generate_tokens(harness, {"video": [None]}, uuid_fields)


def test_the_noise_view_applies_to_a_video(harness):
    media = {"video": [make_test_video(90)]}
    noisy = [
        generate_tokens(harness, media, agla_view="noise", agla_method="view-only", seed=s)
        for s in (1, 2)
    ]
    assert (
        len({tuple(token_ids) for token_ids in (*noisy, generate_tokens(harness, media, agla=0))})
        == 3
    )


def test_a_sibling_with_another_video_length_fails_its_primary(harness, monkeypatch):
    monkeypatch.setattr(view_renderer, "get_video_lengths", lambda _: [1])
    media = {"video": [make_test_video(2)]}
    request = {"prompt": harness.make_prompt_text(media), "multi_modal_data": media}
    (output,) = harness.llm.generate(request, make_params(2, agla_pairing="eager"), use_tqdm=False)
    assert "more of a video's file" in output.outputs[0].stop_reason


def test_unsupported_video_requests_are_rejected(harness, monkeypatch):
    frames, metadata = make_test_video(1)
    with pytest.raises(VLLMValidationError, match="8-bit"):
        generate_tokens(harness, {"video": [(frames.astype(np.float32), metadata)]})
    with pytest.raises(VLLMValidationError, match="`feature` cannot mask a video"):
        generate_tokens(harness, {"video": [make_test_video(1)]}, agla_view="feature")
    with monkeypatch.context() as patch, pytest.raises(VLLMValidationError, match="pruning"):
        patch.setattr(harness.llm.model_config.multimodal_config, "video_pruning_rate", 0.5)
        generate_tokens(harness, {"video": [make_test_video(1)]})
    monkeypatch.setattr(input_processor, "MAX_IMAGES", 3)
    with pytest.raises(VLLMValidationError, match="video frames a request, got 4"):
        generate_tokens(harness, {"video": [make_test_video(1)]})
