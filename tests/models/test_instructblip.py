"""InstructBLIP's image features depend on the prompt."""

import pytest
import transformers as hf
from vllm.exceptions import VLLMValidationError

from benchmarks.tiny_models import make_test_image
from tests.support.engines import create_llm, get_token_ids, make_params, make_prompt
from tests.support.model_harness import MAX_TOKENS, QUERY, make_image_sets, make_views

pytestmark = pytest.mark.parametrize("harness", ["instructblip"], indirect=True, scope="module")
MEDIA = {"image": [make_test_image(1)]}


@pytest.mark.parametrize("view", ["pixel", "zoom"])
def test_tokens_equal_the_oracle(harness, view):
    harness.assert_outputs_equal(*harness.make_cases(make_image_sets(1), view))


def test_a_view_of_another_size_is_accepted(harness):
    harness.assert_resized_views_are_accepted(MEDIA)


@pytest.mark.parametrize("uuids", [{}, {"image": ["same"]}], ids=["by pixels", "by uuid"])
def test_no_prompt_gets_the_features_of_another(harness, uuids):
    """These prompts have the same tokens in their first KV block, which holds the image."""
    views = make_views(MEDIA, harness.matcher)
    for suffix in ("cat?", "dog?", "a longer one?"):
        text = f"is there, in this, {suffix}"
        request = make_prompt(text, *MEDIA["image"], multi_modal_uuids=uuids)
        params = [make_params(6, agla=0), make_params(6, agla_beta=0.1, agla_query=QUERY)]
        outputs = harness.llm.generate([request] * 2, params, use_tqdm=False)
        expected = (
            harness.oracle.decode_greedy(text, MEDIA, views, 6, alpha, 0.1) for alpha in (0, 2)
        )
        assert list(map(get_token_ids, outputs)) == [result.tokens for result in expected]


def test_a_chat_is_rendered_as_its_text_without_a_template(harness):
    parts = [
        {"type": "image_pil", "image_pil": make_test_image(1)},
        {"type": "text", "text": "a cat?"},
    ]
    (output,) = harness.llm.chat(
        [{"role": "user", "content": parts}], make_params(MAX_TOKENS, agla=0)
    )
    assert (
        get_token_ids(output)
        == harness.oracle.decode_greedy("a cat?", MEDIA, MEDIA, MAX_TOKENS, 0).tokens
    )


def test_a_prompt_may_be_longer_than_the_q_former_reads(harness):
    (output,) = harness.llm.generate(
        make_prompt("so " * 40, make_test_image(1)), make_params(2), use_tqdm=False
    )
    assert output.outputs[0].finish_reason == "length"


def test_two_images_are_rejected(harness):
    with pytest.raises(VLLMValidationError, match="At most 1 image"):
        harness.llm.generate(
            make_prompt("so", make_test_image(1), make_test_image(2)),
            make_params(1),
            use_tqdm=False,
        )


def test_flan_t5_is_rejected_by_name(harness, tmp_path):
    config = hf.InstructBlipConfig(
        text_config=hf.T5Config(), architectures=["InstructBlipForConditionalGeneration"]
    )
    config.save_pretrained(tmp_path)
    harness.oracle.processor.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Flan-T5"), create_llm(str(tmp_path)):
        pass
