"""Each of vLLM's ways to use several devices gives the oracle's tokens, with real processes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from agla_vllm import make_view
from benchmarks.tiny_models import make_test_image
from tests.support.oracle import Oracle
from tests.support.server import run_server

pytestmark = pytest.mark.slow
FLAGS = ["--kv-cache-memory-bytes", "16M", "--max-model-len", "128", "--max-num-seqs", "16"]
ALPHA_BETA_VALUES = [(1.0, 0.1), (2.0, 0.5), (2.0, 0.9)]


@pytest.fixture(scope="module")
def assert_exact(deep_llava, tiny_siglip):
    oracle, cases = Oracle(deep_llava), []
    for seed in range(6):
        (alpha, beta), text, max_tokens = ALPHA_BETA_VALUES[seed % 3], f"w{seed} w9", 6 + 2 * seed
        view = make_view(make_test_image(seed), text, tiny_siglip)
        result = oracle.decode_greedy(
            f"<image> {text} w0", [make_test_image(seed)], [view], max_tokens, alpha, beta
        )
        for pairing in ("lazy", "eager"):
            xargs = {"agla_alpha": alpha, "agla_beta": beta, "agla_pairing": pairing}
            cases.append((seed, text, xargs, result))
    assert sum(result.num_changed_tokens for *_, result in cases) > 6
    assert any(result.first_ambiguous_step for *_, result in cases)
    assert cases[0][-1].first_ambiguous_step is not None  # It also runs alone, and must park.

    def assert_exact(server):
        def generate_tokens(case):
            seed, text, xargs, result = case
            response = server.chat(
                make_test_image(seed), text, xargs, max_tokens=len(result.tokens)
            )
            return response.choices[0].token_ids

        expected = [result.tokens for *_, result in cases]
        with ThreadPoolExecutor(len(cases)) as executor:
            assert list(executor.map(generate_tokens, cases)) == expected
        assert not server.get_leaked_resources()
        # With one request, the engines are idle while it is parked.
        assert generate_tokens(cases[0]) == expected[0]

    return assert_exact


@pytest.mark.parametrize("flag", ["--tensor-parallel-size=2", "--pipeline-parallel-size=3"])
def test_tensor_and_pipeline_parallelism_are_exact(flag, assert_exact, deep_llava, tiny_siglip):
    with run_server(deep_llava, tiny_siglip, *FLAGS, flag) as server:
        assert_exact(server)


# vLLM steps the ranks together where a config names experts. This model has none to run.
LOCKSTEP_FLAG = '--hf-overrides={"text_config": {"num_experts": 2}}'


@pytest.mark.parametrize(
    "flag", ["--api-server-count=2", LOCKSTEP_FLAG], ids=["independent", "lockstep"]
)
def test_data_parallelism_is_exact(flag, assert_exact, deep_llava, tiny_siglip):
    flags = ["--data-parallel-size=2", "--data-parallel-address=127.0.0.1", flag]
    with run_server(deep_llava, tiny_siglip, *FLAGS, *flags) as server:
        assert_exact(server)
        assert all(
            server.get_metrics(*(f'vllm:request_success_total{{engine="{i}"' for i in (0, 1)))
        )
        assert server.get_metric("agla_requests_total") == 13


def test_the_ray_executor_with_a_matcher_on_ray_is_exact(
    ray_address, assert_exact, deep_llava, tiny_siglip
):
    flags = ["--distributed-executor-backend=ray", "--pipeline-parallel-size=2"]
    flags += [f"--agla-matcher-ray={ray_address}", "--agla-matcher-device=cpu"]
    environment = {"RAY_ADDRESS": ray_address}  # Otherwise vLLM starts another cluster.
    with run_server(deep_llava, tiny_siglip, *FLAGS, *flags, environment=environment) as server:
        assert_exact(server)
        num_paired = server.get_metric('agla_requests_total{outcome="paired"}')
        assert server.get_metric("agla_matcher_cache_queries_total") == num_paired > 6
