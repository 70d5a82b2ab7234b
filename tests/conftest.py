import os

os.environ["VLLM_HOST_IP"] = "127.0.0.1"
os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # Lets tests inspect the scheduler.
# On a GPU: a host sync during a step is an error, and attention keeps float32 precision.
os.environ.setdefault("VLLM_GPU_SYNC_CHECK", "error")
os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")

import pytest
from vllm.platforms import current_platform  # noqa: F401  # Sets Triton's mode before kernels load.

from benchmarks import tiny_models


def make_checkpoint_fixture(write_checkpoint):
    """Return a session fixture whose value is the directory that `write_checkpoint` has filled."""

    @pytest.fixture(scope="session")
    def fixture(tmp_path_factory):
        directory = str(tmp_path_factory.mktemp(write_checkpoint.__name__))
        write_checkpoint(directory)
        return directory

    return fixture


tiny_llava = make_checkpoint_fixture(tiny_models.write_llava)
tiny_lora = make_checkpoint_fixture(tiny_models.write_lora)
tiny_siglip = make_checkpoint_fixture(tiny_models.write_siglip)
tiny_blip = make_checkpoint_fixture(tiny_models.write_blip)
tiny_blip_vqa = make_checkpoint_fixture(tiny_models.write_blip_vqa)
