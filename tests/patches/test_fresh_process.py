"""A user's script: no environment variable, and the engine core in a separate process."""

import json
import subprocess
import sys

from agla_vllm import make_view
from benchmarks.tiny_models import make_test_image
from tests.support.oracle import Oracle
from tests.support.server import get_user_environment

SCRIPT = """
import json, sys
import triton.language  # As other libraries may, before vLLM picks a platform.
from PIL import Image
import agla_vllm

def list_patched_methods():
    return sorted(
        f"{owner.__name__}.{name}"
        for module_name, module in list(sys.modules.items()) if module_name.startswith("vllm.")
        for owner in list(vars(module).values())
        if type(owner).__name__ in ("type", "ABCMeta") and owner.__module__ == module_name
        for name, value in vars(owner).items()
        if (code := getattr(getattr(value, "__func__", value), "__code__", None))
        and code.co_filename.endswith("patches/patching.py")
    )

if __name__ == "__main__":
    model, matcher, image_path, output_path = sys.argv[1:]
    image = Image.open(image_path)
    agla_vllm.make_view(image, "w1", matcher)  # Starts torch's threads before vLLM forks.
    from vllm import LLM, SamplingParams

    engine_args = {"dtype": "float32", "kv_cache_memory_bytes": 16 << 20}
    prompt = {"prompt": "<image> w1 w2", "multi_modal_data": {"image": image}}
    result = {}
    for name, config in [("plain", {}), ("agla", {"agla": {"matcher": matcher, "beta": 0.1}})]:
        llm = LLM(model, additional_config=config, **engine_args)
        (output,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=12))
        token_ids = list(output.outputs[0].token_ids)
        result[name] = {"tokens": token_ids, "patched": list_patched_methods()}
        del llm
    json.dump(result, open(output_path, "w"))
"""


def test_the_plugin_is_inactive_until_enabled_and_then_exact(tmp_path, tiny_llava, tiny_siglip):
    script_path, image_path, output_path = (
        tmp_path / name for name in ("script.py", "image.png", "out.json")
    )
    script_path.write_text(SCRIPT)
    make_test_image(0).save(image_path)
    command = [sys.executable, script_path, tiny_llava, tiny_siglip, image_path, output_path]
    subprocess.run(command, env=get_user_environment(), check=True, timeout=300)
    plain, agla = json.loads(output_path.read_text()).values()

    assert plain["patched"] == [
        "EngineArgs.add_cli_args",
        "EngineArgs.create_engine_config",
        "InputProcessor.process_inputs",  # Rejects requests that ask for AGLA.
    ]
    assert "OutputProcessor.process_outputs" in agla["patched"]
    case = (
        "<image> w1 w2",
        [make_test_image(0)],
        [make_view(make_test_image(0), "w1 w2", tiny_siglip)],
        12,
    )
    oracle = Oracle(tiny_llava)
    assert plain["tokens"] == oracle.decode_greedy(*case, alpha=0).tokens
    assert agla["tokens"] == oracle.decode_greedy(*case, beta=0.1).tokens != plain["tokens"]
