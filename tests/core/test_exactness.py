"""The engine's greedy tokens equal the oracle's, however it is configured."""

import os
import random
from collections import Counter
from dataclasses import dataclass

import pytest
from PIL import Image
from vllm.config import CompilationMode
from vllm.platforms import current_platform

from agla_vllm import make_view
from agla_vllm.core.scheduler import PairScheduler
from agla_vllm.matching.matchers.base import Matcher
from benchmarks.tiny_models import make_test_image
from tests.support.engines import (
    assert_no_leaks,
    create_llm,
    get_scheduler,
    get_token_ids,
    make_params,
    make_prompt,
)
from tests.support.input_transforms import apply_feature_mask, apply_noise
from tests.support.oracle import Oracle, OracleResult

TINY_KV_CACHE = {"num_gpu_blocks_override": 17}
# The engine's options, and the causes of rewinds that they must trigger.
CONFIGS = {
    "async": ({"async_scheduling": True}, ()),
    "sync": ({"async_scheduling": False}, ()),
    "tiny-kv": (TINY_KV_CACHE, ("pair preempted",)),
    "tiny-kv-sync": (TINY_KV_CACHE | {"async_scheduling": False}, ("pair preempted",)),
    "tiny-budget": ({"max_num_batched_tokens": 17, "max_num_seqs": 17}, ()),
    "odd-slots": ({"max_num_seqs": 3}, ()),
    "priority": (TINY_KV_CACHE | {"scheduling_policy": "priority"}, ("pair preempted",)),
    "no-prefix-cache": ({"enable_prefix_caching": False}, ()),
    "members-skipped": ({}, ("one member sampled",)),
}
DEFAULT_CONFIGS = ("tiny-kv", "members-skipped")  # `.ci/run` runs the others too.


@pytest.fixture(scope="module", autouse=True)
def disable_half_precision():
    """On a GPU, float16 rounding varies with the matcher's batch, and could change a view."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Matcher, "supports_half_precision", False)
        yield


@dataclass
class RequestCase:
    text: str
    image: Image.Image
    options: dict
    max_tokens: int
    expected: OracleResult


@pytest.fixture(scope="module")
def cases(tiny_llava, tiny_siglip):
    oracle, rng, cases = Oracle(tiny_llava), random.Random(1), []
    for i in range(24):
        image = make_test_image(i % 9)
        query = " ".join(f"w{rng.randrange(226)}" for _ in range(rng.randint(1, 30)))
        text = f"{query} <image>" if i % 8 == 7 else f"<image> {query}"
        alpha, beta = rng.choice([(2.0, 0.5), (1.0, 0.1), (2.0, 0.9), (2.0, 0.97)])
        max_tokens = rng.choice([1, 2, 8, 20, 30])
        options = {"agla_alpha": alpha, "agla_beta": beta}
        if i % 6 == 5:
            options, alpha = {"agla": 0}, 0
        views, method = [make_view(image, query, tiny_siglip)], "agla"
        if i % 6 == 1:
            options |= {"agla_view": "feature", "agla_ratio": 0.4}
            views = apply_feature_mask([image], query, tiny_siglip, 0.4)
        elif i % 12 == 3:
            options["agla_method"] = method = "vcd"
            views = apply_noise([image])
        expected = oracle.decode_greedy(
            text, [image], views, max_tokens, alpha, beta, method=method
        )
        cases.append(RequestCase(text, image, options, max_tokens, expected))
    return cases


@pytest.fixture
def rewind_counts(monkeypatch):
    """Counts the rewinds of pairs, by cause."""
    counts = Counter()
    rewind = PairScheduler._rewind_pair

    def count_rewind(self, pair):
        are_both_running = all(member in self.running for member in pair.members)
        counts["one member sampled" if are_both_running else "pair preempted"] += 1
        rewind(self, pair)

    monkeypatch.setattr(PairScheduler, "_rewind_pair", count_rewind)
    return counts


def assert_cuda_features_are_enabled(vllm_config, options):
    assert vllm_config.scheduler_config.async_scheduling == options.get("async_scheduling", True)
    if current_platform.is_cuda():
        assert vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs()
        assert vllm_config.compilation_config.mode == CompilationMode.VLLM_COMPILE
        assert os.environ["VLLM_GPU_SYNC_CHECK"] == "error"


def test_cases_cover_no_sibling_a_late_sibling_and_changed_tokens(cases):
    steps = [case.expected.first_ambiguous_step for case in cases if "agla" not in case.options]
    assert None in steps and 0 in steps and max(step or 0 for step in steps) > 3
    assert sum(case.expected.num_changed_tokens for case in cases) >= 20


@pytest.mark.parametrize(
    "config",
    [pytest.param(c, marks=[] if c in DEFAULT_CONFIGS else pytest.mark.ci) for c in CONFIGS],
)
def test_lazy_and_eager_tokens_equal_the_oracle(
    config, cases, rewind_counts, tiny_llava, tiny_siglip
):
    options, expected_causes = CONFIGS[config]
    rng = random.Random(2)
    runs = [(case, pairing) for case in cases for pairing in ("lazy", "eager")]
    if config == "tiny-budget":  # Its encoder cache holds one image, so these are rejected.
        runs = [run for run in runs if not run[0].text.endswith("<image>")]
    rng.shuffle(runs)
    with create_llm(tiny_llava, tiny_siglip, **options) as llm:
        assert_cuda_features_are_enabled(llm.llm_engine.vllm_config, options)
        if config == "members-skipped":  # vLLM skips a request whose transfer is pending.
            get_scheduler(llm)._ec_transfer_pending = lambda *_: rng.random() < 0.05
        outputs = llm.generate(
            [make_prompt(case.text, case.image) for case, _ in runs],
            [
                make_params(
                    case.max_tokens,
                    agla_pairing=pairing,
                    logprobs=rng.choice([None, 1]),
                    **case.options,
                )
                for case, pairing in runs
            ],
            priority=[rng.randrange(3) for _ in runs] if config == "priority" else None,
            use_tqdm=False,
        )
        assert_no_leaks(llm)

    expected = [case.expected.tokens for case, _ in runs]
    assert [get_token_ids(output) for output in outputs] == expected
    for output in outputs:  # Sibling requests share a message with logprobs, indexed by position.
        if logprobs := output.outputs[0].logprobs:
            assert all(
                token in step for token, step in zip(get_token_ids(output), logprobs, strict=True)
            )
    assert all(rewind_counts[cause] for cause in expected_causes), rewind_counts
