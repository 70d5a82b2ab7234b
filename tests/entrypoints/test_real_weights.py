"""SmolVLM-256M and SigLIP, over HTTP."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from openai import BadRequestError
from PIL import Image, ImageDraw

from agla_vllm import make_view
from tests.support.input_transforms import apply_feature_mask
from tests.support.oracle import Oracle
from tests.support.server import run_server

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MAX_TOKENS = 12


def draw_house_scene():
    image = Image.new("RGB", (480, 360), "skyblue")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 260, 480, 360), "green")
    draw.rectangle((60, 160, 200, 280), "firebrick")
    draw.polygon([(45, 160), (130, 90), (215, 160)], "dimgray")
    draw.ellipse((380, 20, 450, 90), "yellow")
    return image


def test_tokens_over_http_equal_the_oracle():
    image, oracle = draw_house_scene(), Oracle(MODEL, do_image_splitting=False)
    eos_token_id = oracle.processor.tokenizer.convert_tokens_to_ids("<end_of_utterance>")
    cases = [
        ("Describe this image.", 2.0, 0.5, {}),
        ("What is next to the house?", 1.0, 0.1, {}),
        ("Is there a dog in the image?", 2.0, 0.5, {}),
        ("Describe the sun.", 2.0, 0.1, {"agla_view": "feature", "agla_ratio": 0.6}),
    ]
    expected = []
    for query, alpha, beta, view_options in cases:
        content = [{"type": "image"}, {"type": "text", "text": query}]
        text = oracle.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        views = [make_view(image, query)]
        if view_options:
            views = apply_feature_mask([image], query, "siglip", 0.6, grid_size=(8, 8), crop=False)
        expected.append(
            oracle.decode_greedy(
                text, [image], views, MAX_TOKENS, alpha, beta, stop_token_ids={eos_token_id}
            )
        )
    assert (
        any(result.num_changed_tokens for result in expected[:3]) and expected[3].num_changed_tokens
    )

    flags = "--mm-processor-kwargs", '{"do_image_splitting": false}', "--max-model-len", "1024"
    flags += ("--trust-request-mm-kwargs",)
    with run_server(MODEL, "siglip", *flags) as server, ThreadPoolExecutor(6) as executor:

        def generate_tokens(query, alpha, beta, view_options, pairing):
            xargs = {
                "agla_alpha": alpha,
                "agla_beta": beta,
                "agla_pairing": pairing,
                **view_options,
            }
            return server.chat(image, query, xargs, max_tokens=MAX_TOKENS).choices[0].token_ids

        futures = [
            executor.submit(generate_tokens, *case, pairing)
            for pairing in ("lazy", "eager")
            for case in cases
        ]
        assert [future.result() for future in futures] == [result.tokens for result in expected] * 2

        tiling_body = {
            "mm_processor_kwargs": {"do_image_splitting": True, "size": {"longest_edge": 1024}}
        }
        with pytest.raises(BadRequestError, match=r"`feature` needs .* split into tiles"):
            server.chat(image, "Why?", {"agla_view": "feature"}, tiling_body)
