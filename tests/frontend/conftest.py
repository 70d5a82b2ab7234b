import pytest

from agla_vllm import make_view
from agla_vllm.frontend.view_renderer import ViewRenderer
from tests.support.engines import assert_no_leaks, create_llm
from tests.support.oracle import Oracle


@pytest.fixture(scope="module")
def llm(tiny_llava, tiny_siglip):
    """Module-scoped, so that it stops before another module starts an engine."""
    with create_llm(tiny_llava, tiny_siglip, enable_mm_embeds=True) as llm:
        yield llm


@pytest.fixture
def generate(llm):
    yield lambda prompts, params: llm.generate(prompts, params, use_tqdm=False)
    assert_no_leaks(llm)


@pytest.fixture(scope="module")
def oracle(tiny_llava):
    return Oracle(tiny_llava)


@pytest.fixture(scope="module")
def get_expected_tokens(oracle, tiny_siglip):
    """Returns the oracle's tokens under LOW_BETA_OPTIONS, and asserts that the view changed one."""

    def get_expected_tokens(text, images, query, max_tokens, **options):
        views = [make_view(image, query, tiny_siglip) for image in images]
        result = oracle.decode_greedy(text, images, views, max_tokens, 1.0, 0.1, **options)
        assert result.num_changed_tokens
        return result.tokens

    return get_expected_tokens


@pytest.fixture
def rendered_queries(monkeypatch):
    """The query of each request whose views were rendered. The query "w99" raises an error."""
    queries, render_sibling_prompt = [], ViewRenderer.render_sibling_prompt

    def record_query(self, state, relevances):
        queries.append(state.view.query)
        if state.view.query == "w99":
            raise RuntimeError("/a/private/path")
        return render_sibling_prompt(self, state, relevances)

    monkeypatch.setattr(ViewRenderer, "render_sibling_prompt", record_query)
    return queries


@pytest.fixture
def encoded_images(monkeypatch):
    """The images that an engine in this process has passed to its encoder."""
    from vllm.v1.worker.gpu.mm.encoder_runner import EncoderRunner

    images, execute_mm_encoder = [], EncoderRunner.execute_mm_encoder

    def record_images(self, items):
        images.extend(items)
        return execute_mm_encoder(self, items)

    monkeypatch.setattr(EncoderRunner, "execute_mm_encoder", record_images)
    return images
