"""Start-up behavior that needs a worker, an engine or a server."""

import subprocess
import sys

import pytest
import torch
from vllm import EngineArgs
from vllm.exceptions import VLLMValidationError
from vllm.utils.mem_constants import GiB_bytes
from vllm.v1.worker import extensible_kv_cache, gpu_worker
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from agla_vllm import make_view
from agla_vllm.errors import IncompatibleConfigError, MatcherError
from agla_vllm.frontend.engine_startup import start_engine
from agla_vllm.frontend.sibling_dispatcher import SyncSiblingDispatcher
from agla_vllm.matching import loading
from agla_vllm.patches import gpu_worker as gpu_worker_patches
from agla_vllm.protocol import get_reservation
from agla_vllm.startup import matcher_placement
from benchmarks.launch import VLLM_COMMAND
from benchmarks.tiny_models import make_test_image
from tests.support.engines import (
    assert_no_leaks,
    create_llm,
    get_token_ids,
    make_params,
    make_prompt,
)
from tests.support.oracle import Oracle
from tests.support.server import get_user_environment


def test_a_cache_of_one_context_serves_pairs_up_to_half_of_it(tiny_llava, tiny_siglip):
    """Nine blocks of 16 tokens, less vLLM's null block, hold two sequences of 64 tokens."""
    image, long_text = make_test_image(2), "<image>" + " w5" * 28
    view = make_view(image, "w1 w2", tiny_siglip)
    expected = Oracle(tiny_llava).decode_greedy("<image> w1 w2", [image], [view], 64 - 38, 1, 0.1)
    options = {"max_model_len": -1, "kv_cache_memory_bytes": 9 * 16 * 2048}
    with create_llm(tiny_llava, tiny_siglip, **options) as llm:
        assert llm.model_config.max_model_len == 128
        lazy, eager, too_long, plain = llm.generate(
            [make_prompt("<image> w1 w2", image)] * 2 + [make_prompt(long_text, image)] * 2,
            [
                make_params(80, agla_alpha=1, agla_beta=0.1, agla_pairing="lazy"),
                make_params(80, agla_alpha=1, agla_beta=0.1, agla_pairing="eager"),
                make_params(4),
                make_params(40, agla=0),
            ],
            use_tqdm=False,
        )
        assert_no_leaks(llm)
    assert expected.num_changed_tokens
    assert get_token_ids(lazy) == get_token_ids(eager) == expected.tokens
    assert lazy.outputs[0].finish_reason == eager.outputs[0].finish_reason == "length"
    assert too_long.outputs[0].finish_reason == "error"
    assert "has 64 tokens" in too_long.outputs[0].stop_reason
    assert len(get_token_ids(plain)) == 40


def test_a_model_that_replaces_the_sampler_is_rejected_by_name(tiny_llava, monkeypatch):
    class CustomSampler:
        pass

    monkeypatch.setattr(DefaultModelState, "custom_sampler", lambda *_: (CustomSampler(), None))
    with (
        pytest.raises(
            IncompatibleConfigError, match=r"LlavaForConditionalGeneration.*\(CustomSampler\)"
        ),
        create_llm(tiny_llava, agla={"method": "vcd"}),
    ):
        pass


def test_an_engine_without_agla_rejects_requests_that_ask_for_it(tiny_llava):
    with create_llm(tiny_llava) as llm:
        for keys in ({"agla_view": "zoom"}, {"agla": 1}, {"agla": "maybe"}):
            with pytest.raises(VLLMValidationError, match=f"{next(iter(keys))}.* without --agla"):
                llm.generate(
                    make_prompt("<image> w1", make_test_image(1)),
                    make_params(2, **keys),
                    use_tqdm=False,
                )
        # The engine never received this image, so the front end must send it again.
        params = make_params(2, agla=0, agla_view="zoom")
        (output,) = llm.generate(
            make_prompt("<image> w1", make_test_image(1)), params, use_tqdm=False
        )
    assert len(get_token_ids(output)) == 2


@pytest.fixture
def gpu_config(tiny_llava, tiny_siglip, monkeypatch):
    """A config whose matcher shares a GPU with the model, and a video budget of 1 GiB."""
    monkeypatch.setattr(matcher_placement, "_select_device", lambda *_: ("cuda:0", 1))
    agla = {"agla": {"matcher": tiny_siglip}}
    args = EngineArgs(tiny_llava, additional_config=agla, mm_ipc_gpu_memory_gb=1)
    return args.create_engine_config()


@pytest.mark.parametrize("module", [gpu_worker, extensible_kv_cache])
def test_the_reservation_is_subtracted_once_and_apart_from_the_video_budget(gpu_config, module):
    mm_config = gpu_config.model_config.multimodal_config
    reserved_bytes = get_reservation(gpu_config.additional_config).num_bytes
    gpu_worker_patches.register_config(gpu_config)
    assert reserved_bytes > GiB_bytes
    assert mm_config.mm_ipc_gpu_memory_gb == 1
    remaining_bytes = module.reserve_mm_ipc_gpu_memory(20 * GiB_bytes, mm_config, 1)
    assert remaining_bytes == 19 * GiB_bytes - reserved_bytes
    with pytest.raises(MatcherError, match=r"Only 0.50 GiB .*siglip.* --agla-matcher-device"):
        module.reserve_mm_ipc_gpu_memory(3 * GiB_bytes // 2, mm_config, 1)


def test_an_engine_that_fails_to_start_names_the_reservation(gpu_config):
    def raise_kv_cache_error(*_):
        raise ValueError("To serve at least one request, more KV cache is needed.")

    with pytest.raises(ValueError, match=r"(?s)KV cache is needed.*matcher .* reserves \d"):
        start_engine(None, raise_kv_cache_error, gpu_config, SyncSiblingDispatcher)


def test_a_matcher_that_does_not_fit_its_device_names_the_options(monkeypatch):
    def load_matcher(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(loading, "load_matcher", load_matcher)
    with pytest.raises(MatcherError, match=r"'siglip' on cuda:1: CUDA out .*--agla-matcher-device"):
        loading.start_matcher("siglip", "cuda:1", 1, print)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--agla-matcher", "/no/such/matcher"], "Error: Cannot load the AGLA matcher"),
        pytest.param(
            ["--max-num-seqs", "1"], "Error: --agla cannot be used with", marks=pytest.mark.ci
        ),
    ],
)
def test_a_startup_error_is_printed_without_a_traceback(tiny_llava, flags, message):
    command = [*VLLM_COMMAND, "serve", tiny_llava, "--agla", *flags]
    command += ["--host", "127.0.0.1", "--port", "0"]
    result = subprocess.run(command, env=get_user_environment(), capture_output=True, text=True)
    assert result.returncode == 1
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stdout + result.stderr


WORKQUEUE_SCRIPT = """
import sys
import numba, numpy as np
from PIL import Image
from vllm import LLM, SamplingParams
from vllm.model_executor.models.llava import LlavaMultiModalProcessor
from vllm.utils.jit_monitor import numba_workqueue_threading_layer

@numba.njit(parallel=True, nogil=True)
def compute_sum(count):
    total = 0.0
    for index in numba.prange(count):
        total += np.sin(index)
    return total

def apply_with_numba(self, *args, apply=LlavaMultiModalProcessor.apply, **kwargs):
    with numba_workqueue_threading_layer():
        compute_sum(20_000_000)
    return apply(self, *args, **kwargs)

LlavaMultiModalProcessor.apply = apply_with_numba
options = {"dtype": "float32", "kv_cache_memory_bytes": 16 << 20, "gpu_memory_utilization": 0.05}
llm = LLM(sys.argv[1], additional_config={"agla": {"view": "centre", "matcher": "none"}}, **options)
sampling = SamplingParams(max_tokens=1, extra_args={"agla_pairing": "eager"})
for index in range(8):  # Each view is processed while the next prompt is.
    media = {"image": Image.new("RGB", (48, 48), (index, 0, 0))}
    llm.enqueue({"prompt": "<image> w1", "multi_modal_data": media}, sampling, use_tqdm=False)
    llm.llm_engine.output_processor.process_outputs(llm.llm_engine.engine_core.get_output().outputs)
print("paired", sum(output.agla["paired"] for output in llm.wait_for_completion(use_tqdm=False)))
"""


@pytest.mark.ci
def test_a_processor_that_uses_numbas_workqueue_never_runs_on_two_threads(tiny_llava):
    """Concurrent use makes numba abort the process. Kimi-K3's processor uses this layer."""
    command = [sys.executable, "-c", WORKQUEUE_SCRIPT, tiny_llava]
    assert "paired 8" in subprocess.check_output(command, text=True)
