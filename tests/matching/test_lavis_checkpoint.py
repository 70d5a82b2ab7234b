"""Tests loading LAVIS's .pth files. `make test-lavis` checks their layout against LAVIS itself."""

import os

import pytest
import torch
from safetensors.torch import load_file

from agla_vllm import make_view
from agla_vllm.errors import MatcherError
from agla_vllm.matching import lavis
from agla_vllm.matching.loading import get_weight_bytes, load_matcher
from benchmarks.against_lavis.fixtures import convert_keys_to_lavis
from benchmarks.tiny_models import make_test_image


@pytest.fixture
def weights(tiny_blip, monkeypatch):
    monkeypatch.setattr(lavis, "TOKENIZER_NAME", tiny_blip)
    monkeypatch.setattr(lavis, "IMAGE_SIZE", 48)
    return convert_keys_to_lavis(load_file(f"{tiny_blip}/model.safetensors"))


@pytest.mark.parametrize("use_published_format", [True, False])
def test_pth_file_gives_the_same_view_as_the_hf_checkpoint(
    weights, tiny_blip, tmp_path, use_published_format
):
    weights["visual_encoder_m.blocks.0.mlp.fc1.weight"] = weights["image_queue"] = torch.ones(2, 2)
    contents = {"model": weights, "epoch": 5} if use_published_format else weights
    path = tmp_path / "COCO.PTH"
    torch.save(contents, path, _use_new_zipfile_serialization=use_published_format)
    actual, expected = (
        make_view(make_test_image(0), "w1 w2", name, ratio=0.4) for name in (path, tiny_blip)
    )
    assert actual.tobytes() == expected.tobytes() != make_test_image(0).tobytes()
    assert get_weight_bytes(str(path)) == get_weight_bytes(tiny_blip)


@pytest.mark.parametrize(
    ("missing_key", "message"),
    [
        ("itm_head.weight", "not a BLIP checkpoint for retrieval"),
        ("visual_encoder.norm.bias", "missing 1 weights, such as vision_model.post_layernorm.bias"),
    ],
)
def test_file_with_missing_weights_is_rejected(weights, tmp_path, missing_key, message):
    del weights[missing_key]
    torch.save({"model": weights}, path := tmp_path / "model.pth")
    with pytest.raises(MatcherError, match=message):
        load_matcher(str(path), "cpu")


def test_loading_a_file_does_not_execute_code(weights, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "side_effect"),)

    torch.save({"model": weights, "extra": Payload()}, path := tmp_path / "model.pth")
    with pytest.raises(MatcherError, match="objects other than weights"):
        load_matcher(str(path), "cpu")
    assert not (tmp_path / "side_effect").exists()


@pytest.mark.parametrize("content", [b"", b"<html>Not actual</html>", b"PK\3\4 truncated"])
def test_corrupt_file_is_rejected(tmp_path, content):
    (path := tmp_path / "model.pth").write_bytes(content)
    with pytest.raises(MatcherError, match="not a complete PyTorch checkpoint"):
        get_weight_bytes(str(path))
