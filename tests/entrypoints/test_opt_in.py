"""A server with --agla-opt-in."""

import base64
import io

import openai
import pytest
import torch

from benchmarks.tiny_models import make_test_image
from tests.support.server import FAULTY_VLLM_COMMAND, make_user_message, run_server

pytestmark = pytest.mark.ci

FLAGS = """--agla-opt-in --agla-alpha 1 --agla-beta 0.1 --kv-cache-memory-bytes 16M
--enable-mm-embeds"""


@pytest.fixture(scope="module")
def server(tiny_llava, tiny_siglip):
    with run_server(tiny_llava, tiny_siglip, *FLAGS.split(), program=FAULTY_VLLM_COMMAND) as server:
        yield server


def post_chat(server, message, headers=None, **fields):
    body = {"messages": [message], "max_tokens": 12, "temperature": 0, "return_token_ids": True}
    return server.http.post("/v1/chat/completions", json=body | fields, headers=headers)


def make_uuid_message(seed, uuid):
    message = make_user_message("w2", make_test_image(seed))
    message["content"][0]["uuid"] = uuid
    return message


@pytest.mark.parametrize(
    ("headers", "xargs", "is_applied"),
    [
        (None, None, False),
        (None, {"other": 1}, False),
        (None, {"agla": 0, "agla_view": "zoom"}, False),
        ({"X-AGLA": "1"}, {"agla": 0}, False),
        (None, {"agla": 1}, True),
        (None, {"agla_pairing": "eager"}, True),
        ({"X-AGLA": "1"}, None, True),
    ],
)
def test_agla_applies_only_to_a_request_that_asks(
    server, oracle, run_oracle, headers, xargs, is_applied
):
    image = make_test_image(0)
    plain = oracle.decode_greedy("<image> w2 w0", [image], [image], 12, alpha=0)
    response = post_chat(server, make_user_message("w2", image), headers, vllm_xargs=xargs)
    expected = run_oracle(0, "w2") if is_applied else plain
    assert response.json()["choices"][0]["token_ids"] == expected.tokens
    assert response.headers["X-AGLA-Applied"] == str(int(is_applied))
    assert ("agla" in response.json()) == is_applied


def test_beam_search_and_image_embeds_need_no_key(server):
    message = make_user_message("w2", make_test_image(0))
    assert post_chat(server, message, use_beam_search=True, n=2, max_tokens=2).status_code == 200
    torch.save(torch.zeros(36, 128), buffer := io.BytesIO())
    embeds = base64.b64encode(buffer.getvalue()).decode()
    message["content"][0] = {"type": "image_embeds", "image_embeds": embeds}
    assert post_chat(server, message).status_code == 200
    assert post_chat(server, message, vllm_xargs={"agla": 1}).status_code == 400


def test_a_request_that_does_not_ask_holds_no_image_even_under_a_uuid(server):
    assert post_chat(server, make_uuid_message(1, "plain")).status_code == 200
    assert not server.get_leaked_resources()


def test_a_plain_requests_uuid_does_not_replace_the_image_of_one_that_asks(server, run_oracle):
    post_chat(server, make_uuid_message(1, "shared")).raise_for_status()
    response = post_chat(server, make_uuid_message(0, "shared"), {"X-AGLA": "1"})
    assert response.json()["choices"][0]["token_ids"] == run_oracle(0, "w2").tokens


def test_a_misspelled_key_is_an_error_rather_than_plain_decoding(server):
    with pytest.raises(openai.BadRequestError, match="agla_veiw"):
        server.chat(make_test_image(0), "w2", {"agla_veiw": "zoom"})
