import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image, ImageColor, ImageDraw
from safetensors.torch import load_file, save_file

from agla_vllm import make_view
from agla_vllm.config import ViewOptions
from agla_vllm.errors import MatcherError
from agla_vllm.matching.batching import BatchedMatcher
from agla_vllm.matching.loading import get_weight_bytes, load_matcher
from agla_vllm.matching.matchers.base import Query
from agla_vllm.matching.views import compute_relevances, create_view
from benchmarks.tiny_models import make_test_image, write_siglip

PHOTO_PATH = Path(__file__).parents[2] / "docs/photo.jpg"
# Model-labeled pixel boxes in that photo: the spoon's bowl, and the cup of coffee.
SPOON_BOX, CUP_BOX = (325, 235, 405, 328), (170, 15, 410, 210)


@pytest.fixture(scope="module", params=["tiny_siglip", "tiny_blip", "tiny_blip_vqa"])
def matcher(request):
    with torch.inference_mode():  # vLLM's callers may be in inference mode.
        return load_matcher(request.getfixturevalue(request.param), "cpu")


def get_relevance(matcher, images, queries):
    features = matcher.encode_images([matcher.preprocess_image(image) for image in images])
    return matcher.compute_relevance(features, [Query(text) for text in queries])


def make_query(num_words):
    return " ".join(f"w{i % 250}" for i in range(num_words))


def test_batched_queries_of_different_lengths_match_unbatched_results(matcher):
    images = [make_test_image(i) for i in range(4)]
    queries = ["w1", make_query(9), make_query(600), "w7 w8"]
    with torch.inference_mode():
        batched_results = get_relevance(matcher, images, queries)
    for image, query, batched in zip(images, queries, batched_results, strict=True):
        (unbatched,) = get_relevance(matcher, [image], [query])
        assert np.ptp(unbatched.grid.numpy()) > 0
        np.testing.assert_allclose(
            batched.grid, unbatched.grid, atol=1e-3 * np.ptp(unbatched.grid.numpy())
        )
        assert batched.mask_ratio == pytest.approx(unbatched.mask_ratio, abs=1e-5)


def test_blip_itm_matches_gradcam_on_the_unmodified_transformers_model(tiny_blip):
    model = hf.BlipForImageTextRetrieval.from_pretrained(tiny_blip)
    for module in model.vision_model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.eps = 1e-6
    pixels = hf.AutoImageProcessor.from_pretrained(tiny_blip)(
        make_test_image(0), return_tensors="pt"
    )
    w1, w2, w3, cls, sep, enc = 5, 6, 7, 1, 2, 256
    cosine = model(torch.tensor([[cls, w1, w2, w3, sep]]), use_itm_head=False, **pixels).itm_score
    attention_maps = []
    cross_attention = model.text_encoder.encoder.layer[6].crossattention.self
    cross_attention.register_forward_hook(lambda _, __, output: attention_maps.append(output[1]))
    logits = model(torch.tensor([[enc, w1, w2, w3, sep]]), **pixels).itm_score
    (gradient,) = torch.autograd.grad(logits[0, 1], attention_maps)
    expected = (
        (attention_maps[0] * gradient.clamp(min=0))[0, :, 1:4, 1:].mean((0, 1)).detach().view(6, 6)
    )

    matcher = load_matcher(tiny_blip, "cpu")
    (actual,) = get_relevance(matcher, [make_test_image(0)], ['W1 "w2".w3!'])
    np.testing.assert_allclose(actual.grid, expected, atol=1e-3 * expected.max().item())
    assert (cosine.item() < 0, actual.mask_ratio) == (True, 0)
    matcher = load_matcher(tiny_blip, "cpu")
    matcher.model.text_proj.weight.neg_()
    matcher.model.text_proj.bias.neg_()
    (negated,) = get_relevance(matcher, [make_test_image(0)], ["w1 w2 w3"])
    assert negated.mask_ratio == pytest.approx(-cosine.item() / 2, abs=1e-5)


@pytest.mark.parametrize("name", ["siglip", "blip-vqa"])
def test_trained_matcher_localizes_the_object_at_the_end_of_a_query(name):
    scene = Image.new("RGB", (400, 400), "white")
    ImageDraw.Draw(scene).ellipse((30, 30, 170, 170), "red")
    ImageDraw.Draw(scene).rectangle((230, 230, 370, 370), "blue")
    matcher = load_matcher(name, "cpu")
    assert not matcher.is_multilingual
    distractors = (f"Is there a {object_name}? " for object_name in ("dog", "car", "tree", "bus"))
    for preamble in (
        "",
        ("Please answer this question. " * 13).join(distractors),
    ):  # 0 or 200 tokens.
        queries = [
            f"{preamble}Is there a {object_name}?" for object_name in ("red circle", "blue square")
        ]
        circle_ratio, square_ratio = (
            get_top_left_ratio(relevance.grid)
            for relevance in get_relevance(matcher, [scene] * 2, queries)
        )
        assert circle_ratio > square_ratio + 0.05


def test_zoom_contains_exactly_the_objects_in_the_query():
    scene = Image.new("RGB", (640, 480), "white")
    ImageDraw.Draw(scene).ellipse((60, 60, 120, 120), "red")
    ImageDraw.Draw(scene).regular_polygon((400, 100, 40), 3, fill="green")
    ImageDraw.Draw(scene).rectangle((500, 380, 560, 440), "blue")

    def get_zoom_colors(query):
        view = make_view(scene, query, view="zoom")
        colors = {color for _, color in view.getcolors(view.width * view.height)}
        return {name for name in ("red", "green", "blue") if ImageColor.getrgb(name) in colors}

    assert get_zoom_colors("Is there a blue square?") == {"blue"}
    assert get_zoom_colors("Is the red circle next to a green triangle?") == {"red", "green"}


@pytest.fixture(scope="module")
def siglip2():
    return load_matcher("siglip2", "cpu")


@pytest.mark.ci
@pytest.mark.parametrize(
    ("query", "box"),
    [
        ("图片里有勺子吗\uff1f", SPOON_BOX),
        ("Gibt es einen Löffel im Bild?", SPOON_BOX),
        ("Is there a SPOON in the image?", SPOON_BOX),
        ("图片里有咖啡吗\uff1f", CUP_BOX),
    ],
)
def test_siglip2_localizes_an_object_in_any_language(siglip2, query, box):
    image, matcher = Image.open(PHOTO_PATH), BatchedMatcher(siglip2, use_worker_thread=False)
    view = create_view(ViewOptions(), query, matcher=matcher)
    (relevance,) = compute_relevances([image], view, matcher)
    row, column = divmod(relevance.grid.argmax().item(), len(relevance.grid))
    left, top, right, bottom = np.divide(box, image.size * 2) * len(relevance.grid)
    assert left - 1 < column < right and top - 1 < row < bottom  # The peak patch overlaps the box.
    assert 0.15 < relevance.mask_ratio < 0.3


@pytest.mark.ci
def test_siglip2_input_is_the_lowercase_padded_prompt(siglip2):
    prompts = ["a photo of a red spoon", "a photo of a 勺子"]
    expected = siglip2.tokenizer(prompts, padding="max_length", max_length=64).input_ids
    assert siglip2.tokenize_query("Is there a Red Spoon? 有勺子吗") == expected


def test_config_without_architectures_loads_by_its_model_type(tmp_path):
    write_siglip(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["architectures"]  # As in SigLIP 2's checkpoint.
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert isinstance(load_matcher(str(tmp_path), "cpu").model, hf.SiglipModel)


def test_high_resolution_features_are_the_features_of_the_tiles(tiny_siglip):
    matcher, image = load_matcher(tiny_siglip, "cpu"), make_test_image(0, (96, 96))
    images = make_test_image(1), image
    features = matcher.encode_images(
        [matcher.preprocess_image(item, use_high_resolution=True) for item in images]
    )[1]
    (top_right,) = matcher.encode_images([matcher.preprocess_image(image.crop((48, 0, 96, 48)))])
    torch.testing.assert_close(features[1:].view(12, 12, -1)[:6, 6:].flatten(0, 1), top_right[1:])


def get_top_left_ratio(grid):
    """Return the top-left quadrant's fraction of the relevance in the two diagonal quadrants."""
    heat, half = grid - grid.min(), len(grid) // 2
    return heat[:half, :half].sum() / (heat[:half, :half].sum() + heat[half:, half:].sum())


@pytest.mark.parametrize("num_tokens", [9, 65])  # The folded path and the original path.
def test_cross_attention_output_and_gradient_match_transformers(tiny_blip, num_tokens):
    attention = load_matcher(tiny_blip, "cpu").model.text_encoder.encoder.layer[0].crossattention
    torch.manual_seed(0)
    attention.original.self.value.bias.normal_()
    attention.original.self.key.bias.normal_()
    states, images = torch.randn(3, num_tokens, 128, requires_grad=True), torch.randn(2, 37, 128)
    attention_maps, results, weights = [], [], torch.randn(2, num_tokens, 128)
    attention.dropout.register_forward_hook(lambda _, __, output: attention_maps.append(output))
    for module, rows in ((attention, states), (attention.original, states[:2])):
        output = module(rows, encoder_hidden_states=images)[0]
        results.append(
            (output[:2], *torch.autograd.grad((output[:2] * weights).sum(), attention_maps[-1]))
        )
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)
    assert torch.equal(attention(states, encoder_hidden_states=images)[0][2], states[2])


def test_blank_image_has_finite_relevance(matcher):
    for color in ("black", "white"):
        (actual,) = get_relevance(matcher, [Image.new("RGB", (40, 30), color)], ["w1"])
        assert actual.heat().isfinite().all()


def test_non_finite_relevance_raises(matcher):
    (features,) = matcher.encode_images([matcher.preprocess_image(make_test_image(0))])
    features[5] = torch.inf
    with pytest.raises(ValueError, match="not finite"):
        matcher.compute_relevance([features], [Query("w1")])


def test_get_weight_bytes_matches_the_checkpoint(tiny_siglip):
    weights = load_file(f"{tiny_siglip}/model.safetensors").values()
    assert get_weight_bytes(tiny_siglip) == sum(weight.nbytes for weight in weights)


def test_unsupported_architecture_error_lists_the_alternatives(tiny_llava):
    with pytest.raises(
        MatcherError, match=r"architecture must be one of .*, got LlavaFor.*--agla-matcher.*siglip"
    ):
        get_weight_bytes(tiny_llava)


def test_checkpoint_with_missing_weights_is_rejected(tmp_path):
    write_siglip(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["vision_model.head.probe"]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(MatcherError, match=r"missing 1 weights, such as vision_model\.head\.probe"):
        load_matcher(str(tmp_path), "cpu")
