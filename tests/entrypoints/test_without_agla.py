"""A server that was started without --agla."""

import httpx
import pytest

from benchmarks.launch import VLLM_COMMAND, launch_server
from benchmarks.tiny_models import make_test_image
from tests.support.server import GPU_MEMORY_UTILIZATION, get_user_environment, make_user_message


@pytest.mark.ci
def test_a_request_that_asks_for_agla_gets_a_400_that_names_the_flag(tiny_llava):
    command = [*VLLM_COMMAND, "serve", tiny_llava, "--kv-cache-memory-bytes", "16M"]
    command += ["--gpu-memory-utilization", str(GPU_MEMORY_UTILIZATION)]
    with launch_server(command, get_user_environment()) as (_, url):

        def post_chat(headers=None, **fields):
            body = {
                "messages": [make_user_message("w1", make_test_image(1))],
                "max_tokens": 2,
                **fields,
            }
            return httpx.post(f"{url}/v1/chat/completions", json=body, headers=headers, timeout=60)

        rejected = [
            post_chat(vllm_xargs={"agla_view": "zoom"}),
            post_chat(vllm_xargs={"agla_view": "zoom"}, stream=True),
            post_chat(agla_view="zoom"),
            post_chat({"X-AGLA": "1"}),
            post_chat(vllm_xargs={"agla": 1}, use_beam_search=True),
        ]
        accepted = [post_chat(vllm_xargs={"agla": 0}), post_chat({"X-AGLA": "0"}), post_chat()]
        accepted.append(post_chat(agla=0))
    for response in rejected:
        assert (response.status_code, "started without --agla" in response.text) == (400, True)
    for response in accepted:
        assert (response.status_code, "agla" in response.json()) == (200, False)
        assert "X-AGLA-Applied" not in response.headers
