import pytest

from agla_vllm import make_view
from benchmarks.tiny_models import make_test_image
from tests.support.oracle import Oracle


@pytest.fixture(scope="session")
def oracle(tiny_llava):
    return Oracle(tiny_llava)


@pytest.fixture(scope="session")
def run_oracle(oracle, tiny_siglip):
    """Runs the oracle on a chat with one image, and asserts that the view changed a token."""

    def run_oracle(seed, text, max_tokens=12, **options):
        view = make_view(make_test_image(seed), text, tiny_siglip)
        prompt = f"<image> {text} w0"
        result = oracle.decode_greedy(
            prompt, [make_test_image(seed)], [view], max_tokens, 1, 0.1, **options
        )
        assert result.num_changed_tokens
        return result

    return run_oracle
