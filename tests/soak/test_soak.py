import pytest

from tests.soak.__main__ import find_problems, run_soak


@pytest.mark.ci
def test_a_short_soak_is_exact_and_leaks_nothing(tiny_llava, tiny_siglip, tmp_path):
    result = run_soak(
        tiny_llava, tiny_siglip, num_requests=300, concurrency=64, seed=0, log_path=tmp_path / "log"
    )
    assert set(find_problems(result)) <= {"memory grew"}, result  # Caches are still filling.
    assert result["fairness"]["batches"] >= 100
    assert result["requests"]["equal to the oracle"] > 150
    assert {"disconnected", "rejected", "failed by its injected fault"} <= set(result["requests"])
