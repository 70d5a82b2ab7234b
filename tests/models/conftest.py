import pytest

from tests.support.engines import create_llm
from tests.support.families import FAMILIES
from tests.support.model_harness import ModelHarness


@pytest.fixture(scope="module")
def harness(request, tmp_path_factory, tiny_siglip):
    family, directory = FAMILIES[request.param], str(tmp_path_factory.mktemp(request.param))
    oracle = family.write_checkpoint(directory)
    limits = {"video": 0, "audio": 0} | dict.fromkeys(family.placeholders, 2)
    with create_llm(directory, tiny_siglip, max_model_len=256, limit_mm_per_prompt=limits) as llm:
        yield ModelHarness(family.placeholders, llm, oracle, tiny_siglip)
