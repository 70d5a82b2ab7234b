import json
import subprocess

import pytest

from benchmarks.launch import VLLM_COMMAND
from benchmarks.tiny_models import make_test_image
from tests.support.server import get_user_environment, make_user_message


@pytest.mark.slow
def test_each_line_is_exact_and_reported_or_fails_independently(
    tmp_path, tiny_llava, tiny_siglip, run_oracle
):
    def make_batch_line(seed, xargs):
        body = {
            "model": tiny_llava,
            "messages": [make_user_message("w1", make_test_image(seed))],
            "vllm_xargs": xargs,
        }
        body |= {"max_tokens": 12, "temperature": 0, "return_token_ids": True}
        route = {"custom_id": str(seed), "method": "POST", "url": "/v1/chat/completions"}
        return json.dumps(route | {"body": body})

    input_path, output_path = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    input_path.write_text(
        "\n".join(map(make_batch_line, range(15), [{}, {"agla": 0}, {"agla_beta": 2}, *[{}] * 12]))
    )
    flags = "--agla --agla-alpha 1 --agla-beta 0.1 --dtype float32 --kv-cache-memory-bytes 16M"
    command = [
        *VLLM_COMMAND,
        "run-batch",
        "-i",
        input_path,
        "-o",
        output_path,
        "--model",
        tiny_llava,
    ]
    command += ["--agla-image-memory-gb", "0.00004"]  # 4 images, so most lines must wait.
    command += ["--agla-matcher", tiny_siglip, "--host", "127.0.0.1", *flags.split()]
    subprocess.run(command, env=get_user_environment(), check=True, timeout=400)

    paired, plain, invalid, *others = map(json.loads, output_path.read_text().splitlines())
    assert paired["response"]["body"]["choices"][0]["token_ids"] == run_oracle(0, "w1").tokens
    assert paired["response"]["body"]["agla"] == {"applied": True, "paired": True}
    assert plain["response"]["body"]["agla"] == {"applied": False, "paired": False}
    assert [line["response"]["status_code"] for line in others] == [200] * 12
    assert (invalid["response"]["status_code"], "agla_beta" in str(invalid["error"])) == (400, True)
