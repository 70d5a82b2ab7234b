"""Each view and method, through the engine, against the oracle."""

import pytest
from PIL import Image
from vllm.exceptions import VLLMValidationError

from agla_vllm import make_view
from benchmarks import tiny_models
from benchmarks.tiny_models import make_test_image
from tests.support.engines import (
    MAX_MODEL_LEN,
    assert_no_leaks,
    create_llm,
    get_token_ids,
    make_params,
    make_prompt,
)
from tests.support.input_transforms import apply_feature_mask, apply_noise
from tests.support.oracle import Oracle
from tests.support.prompts import LOW_BETA_OPTIONS, QUERY, TEXT

MAX_TOKENS = 12


def generate_tokens(llm, images, text=TEXT, **options):
    """Return the generated tokens, and assert that lazy and eager pairing agree."""
    params = [
        make_params(MAX_TOKENS, agla_pairing=pairing, **options) for pairing in ("lazy", "eager")
    ]
    lazy, eager = llm.generate([make_prompt(text, *images)] * 2, params, use_tqdm=False)
    assert_no_leaks(llm)
    assert get_token_ids(lazy) == get_token_ids(eager)
    return get_token_ids(lazy)


def get_expected_tokens(oracle, images, views, text=TEXT, beta=0.1, **options):
    result = oracle.decode_greedy(text, images, views, MAX_TOKENS, 1.0, beta, **options)
    assert result.num_changed_tokens
    return result.tokens


@pytest.fixture(scope="class")
def llm(tiny_llava, tiny_siglip):
    """Class-scoped, so that it stops before this module's other engines start."""
    with create_llm(tiny_llava, tiny_siglip) as llm:
        yield llm


class TestWithMatcher:
    @pytest.mark.parametrize("view", ["pixel", "patch", "soft", "random", "zoom", "centre"])
    def test_a_request_chooses_its_query_and_its_view(self, llm, oracle, tiny_siglip, view):
        view_image = make_view(make_test_image(2), "w9", tiny_siglip, view, seed=7)
        actual = generate_tokens(
            llm, [make_test_image(2)], agla_query="w9", agla_view=view, seed=7, **LOW_BETA_OPTIONS
        )
        assert actual == get_expected_tokens(oracle, [make_test_image(2)], [view_image])

    def test_a_fixed_ratio_with_beta_0_equals_the_oracle(self, llm, oracle, tiny_siglip):
        view_image = make_view(make_test_image(2), QUERY, tiny_siglip, ratio=0.6, view_size=384)
        options = {"agla_alpha": 1, "agla_beta": 0, "agla_ratio": 0.6, "agla_view_size": 384}
        assert generate_tokens(llm, [make_test_image(2)], **options) == get_expected_tokens(
            oracle, [make_test_image(2)], [view_image], beta=0
        )

    @pytest.mark.parametrize(
        "options",
        [
            {},
            {"logit_bias": {40: 9.0, 41: 9.0}, "frequency_penalty": 2, "presence_penalty": 1},
            {"repetition_penalty": 1.8, "allowed_token_ids": list(range(5, 15))},
        ],
    )
    def test_view_only_is_plain_decoding_of_the_view(self, llm, tiny_siglip, options):
        view_image = make_view(make_test_image(2), QUERY, tiny_siglip, ratio=0.5)
        actual = generate_tokens(
            llm, [make_test_image(2)], agla_method="view-only", agla_ratio=0.5, **options
        )
        assert actual == generate_tokens(llm, [view_image], agla=0, **options)
        assert actual != generate_tokens(llm, [make_test_image(2)], agla=0, **options)

    def test_vcd_is_seeded_by_the_request(self, llm, oracle):
        images, text = [make_test_image(2), make_test_image(3)], f"<image> {TEXT}"
        expected = [
            get_expected_tokens(oracle, images, apply_noise(images, seed), text, method="vcd")
            for seed in (0, 1)
        ]
        actual = [
            generate_tokens(llm, images, text, agla_method="vcd", seed=s) for s in (None, 1, 0)
        ]
        assert actual == [expected[0], expected[1], expected[0]]
        assert expected[0] != expected[1]

    def test_feature_masks_share_an_encoder_pass_but_no_kv_block(
        self, llm, oracle, tiny_siglip, encoded_images
    ):
        images, text = [make_test_image(11, (144, 48)), make_test_image(12)], f"<image> w4 {TEXT}"
        results = set()
        for query, ratio in [("w5", 0.3), ("w5", 0.7), ("w6", 0.7)]:
            masked = apply_feature_mask(images, query, tiny_siglip, ratio)
            options = {"agla_view": "feature", "agla_query": query, "agla_ratio": ratio}
            actual = generate_tokens(llm, images, text, **options, **LOW_BETA_OPTIONS)
            assert actual == get_expected_tokens(oracle, images, masked, text)
            results.add(tuple(actual))
        plain = oracle.decode_greedy(text, images, images, MAX_TOKENS, alpha=0).tokens
        assert generate_tokens(llm, images, text, agla=0) == plain
        assert (len(results), len(encoded_images)) == (3, 2)

    @pytest.mark.parametrize("view", ["pixel", "feature", "noise"])
    @pytest.mark.parametrize("id_source", ["uuid", "exif"])
    def test_a_view_does_not_inherit_the_cache_id_of_its_image(
        self, llm, oracle, tiny_siglip, view, id_source
    ):
        image, prompt_fields = make_test_image(2), {"cache_salt": f"{view} by {id_source}"}
        views = {
            "pixel": [make_view(image, QUERY, tiny_siglip, ratio=0.5)],
            "feature": apply_feature_mask([image], QUERY, tiny_siglip, 0.5),
            "noise": apply_noise([image]),
        }
        expected = get_expected_tokens(oracle, [image], views[view])
        if id_source == "uuid":
            prompt_fields["multi_modal_uuids"] = {"image": ["two"]}
        else:
            image.getexif()[Image.ExifTags.Base.ImageID] = "two"
            image.info["exif"] = image.getexif().tobytes()
        params = make_params(
            MAX_TOKENS, 1, top_k=1, n=2, agla_view=view, agla_ratio=0.5, **LOW_BETA_OPTIONS
        )
        (output,) = llm.generate(make_prompt(TEXT, image, **prompt_fields), params, use_tqdm=False)
        assert [get_token_ids(output, 0), get_token_ids(output, 1)] == [expected, expected]


def test_a_vcd_engine_needs_no_matcher_and_adds_noise_to_normalized_pixels(tiny_llava, oracle):
    images = [make_test_image(2, (480, 480))]  # A resize would attenuate earlier noise.
    views = apply_noise(images, quantize=False)
    with create_llm(tiny_llava, agla={"method": "vcd"}, mm_device_do_normalize=False) as llm:
        assert generate_tokens(llm, images) == get_expected_tokens(
            oracle, images, views, method="vcd"
        )
        with pytest.raises(VLLMValidationError, match="agla_view pixel needs a matcher"):
            generate_tokens(llm, images, agla_method="agla")
        assert generate_tokens(llm, images, agla_method="agla", agla_view="random", agla_ratio=0.5)


@pytest.fixture(scope="class")
def qwen(tmp_path_factory, tiny_siglip):
    tiny_models.write_qwen2_vl(directory := str(tmp_path_factory.mktemp("qwen")))
    with create_llm(directory, tiny_siglip, limit_mm_per_prompt={"image": 1, "video": 0}) as llm:
        yield llm, Oracle(directory)


class TestDynamicResolutionModel:
    def test_feature_masks_follow_a_grid_of_merged_patches(self, qwen, tiny_siglip):
        llm, oracle = qwen
        images, text = [make_test_image(2, (96, 48))], f"w249 <image> w250 {QUERY}"
        masked = apply_feature_mask(images, "w5", tiny_siglip, 0.5, grid_size=(6, 3), crop=False)
        options = {"agla_view": "feature", "agla_query": "w5", "agla_ratio": 0.5}
        actual = generate_tokens(llm, images, text, **options, **LOW_BETA_OPTIONS)
        assert actual == get_expected_tokens(oracle, images, masked, text)

    @pytest.mark.parametrize(
        ("side", "truncated_text"),
        [
            ("left", "w4 w249 <image> w250 w5 w6 w7 w8"),
            ("right", "w1 w2 w3 w4 w249 <image> w250 w5"),
        ],
    )
    def test_a_sibling_loses_the_same_text_to_truncation_as_its_primary(
        self, qwen, side, truncated_text
    ):
        llm, oracle = qwen
        image, text = make_test_image(3, (96, 96)), "w1 w2 w3 w4 w249 <image> w250 w5 w6 w7 w8"
        (output,) = llm.generate(
            make_prompt(text, image),
            make_params(MAX_TOKENS, agla_view="centre", **LOW_BETA_OPTIONS),
            tokenization_kwargs={"truncate_prompt_tokens": 36 + 7, "truncation_side": side},
            use_tqdm=False,
        )
        view_image = make_view(image, "", view="centre")
        assert get_token_ids(output) == get_expected_tokens(
            oracle, [image], [view_image], truncated_text
        )

    @staticmethod
    def generate_with_larger_view(qwen, num_words):
        """Return the completion for an image of 4 tokens whose view has 36."""
        llm, _ = qwen
        request = make_prompt("w249 <image> w250" + " w1" * num_words, make_test_image(3, (32, 32)))
        params = make_params(
            MAX_TOKENS, agla_view="centre", agla_view_size=96, agla_beta=0, ignore_eos=True
        )
        (completion,) = llm.generate(request, params, use_tqdm=False)[0].outputs
        assert_no_leaks(llm)
        return completion

    def test_a_sibling_prompt_above_max_model_len_fails_its_primary(self, qwen):
        completion = self.generate_with_larger_view(qwen, 100)
        assert completion.finish_reason == "error"
        assert "maximum model length" in completion.stop_reason

    def test_a_sibling_that_reaches_max_model_len_ends_its_primary_by_length(self, qwen):
        completion = self.generate_with_larger_view(qwen, 84)
        assert completion.finish_reason == "length"
        assert len(completion.token_ids) == MAX_MODEL_LEN - (84 + 2 + 36)
