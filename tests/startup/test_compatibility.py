import pytest
import vllm
from vllm import EngineArgs
from vllm.config import KVTransferConfig

from agla_vllm.config import OptionError
from agla_vllm.errors import IncompatibleConfigError, MatcherError
from agla_vllm.matching.loading import get_weight_bytes
from agla_vllm.multimodal import feature_mask
from agla_vllm.protocol import get_reservation
from agla_vllm.startup import matcher_placement

KV_PRODUCER_CONFIG = KVTransferConfig(kv_connector="ExampleConnector", kv_role="kv_producer")


@pytest.fixture
def create_config(tiny_llava, tiny_siglip):
    """Creates a VllmConfig, without loading weights."""

    def create_config(agla=None, **options):
        additional_config = {"agla": {"matcher": tiny_siglip} | (agla or {})}
        args = EngineArgs(tiny_llava, additional_config=additional_config, **options)
        return args.create_engine_config()

    return create_config


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"enable_chunked_prefill": False}, "--no-enable-chunked-prefill"),
        ({"max_num_seqs": 1}, "--max-num-seqs 1"),
        ({"max_num_active_seqs": 1}, "--max-num-active-seqs 1"),
        ({"scheduler_cls": "my.Scheduler"}, "--scheduler-cls my.Scheduler"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative"),
        ({"kv_offloading_size": 1}, "KV connector"),
        ({"kv_transfer_config": KV_PRODUCER_CONFIG}, "disaggregated prefill"),
        ({"language_model_only": True}, "takes no images"),
        ({"limit_mm_per_prompt": {"image": 0}}, "takes no images"),
        ({"runner": "pooling"}, "does not generate"),
        ({"tensor_parallel_size": 2, "enable_batch_sharded_sampling": True}, "batch-sharded"),
    ],
)
def test_an_incompatible_option_is_rejected_by_name(create_config, options, name):
    with pytest.raises(IncompatibleConfigError, match=f"--agla cannot be used with .*{name}"):
        create_config(**options)


def test_the_rust_front_end_is_rejected(create_config, monkeypatch):
    monkeypatch.setattr(vllm.envs, "VLLM_USE_RUST_FRONTEND", True)
    with pytest.raises(IncompatibleConfigError, match="Rust front end"):
        create_config()


def test_an_unsupported_vllm_version_is_rejected(create_config, monkeypatch):
    monkeypatch.setattr(vllm, "__version_tuple__", (0, 37, 0))
    with pytest.raises(IncompatibleConfigError, match=r"install vllm==0\.36"):
        create_config()


def test_a_view_that_needs_a_matcher_is_rejected_without_one(create_config):
    with pytest.raises(OptionError, match="--agla-view zoom needs a matcher"):
        create_config({"matcher": "None", "view": "zoom"})


def test_the_feature_view_is_rejected_for_a_model_without_a_token_grid(create_config, monkeypatch):
    monkeypatch.setattr(feature_mask, "GRID_MODEL_TYPES", ("idefics3",))
    with pytest.raises(ValueError, match=r"`feature` needs .* plain grid.* this model is a llava"):
        create_config({"view": "feature"})


def test_a_missing_matcher_is_rejected_before_the_model_loads(create_config, tmp_path):
    with pytest.raises(MatcherError, match="Choose another with --agla-matcher"):
        create_config({"matcher": str(tmp_path)})


@pytest.mark.parametrize(
    ("requested_device", "options", "device", "num_matchers"),
    [
        (None, {}, "cuda:0", 1),
        (None, {"_api_process_count": 3}, "cuda:0", 3),
        (
            None,
            {"data_parallel_size": 2, "_api_process_count": 2, "_api_process_rank": 1},
            "cuda:1",
            1,
        ),
        (None, {"kv_cache_memory_bytes": 1 << 30}, "cuda:0", 0),
        ("cuda", {}, "cuda:0", 1),
        ("cuda:1", {}, "cuda:1", 0),
        ("cpu", {}, "cpu", 0),
    ],
)
def test_memory_is_reserved_for_each_matcher_on_a_gpu_of_the_model(
    create_config, monkeypatch, tiny_siglip, requested_device, options, device, num_matchers
):
    monkeypatch.setattr(matcher_placement, "current_platform", FakePlatform(has_gpu=True))
    config = create_config({"matcher_device": requested_device}, **options)
    expected_bytes = num_matchers * matcher_placement.get_reservation_bytes(
        get_weight_bytes(tiny_siglip)
    )
    reservation = get_reservation(config.additional_config)
    assert (reservation.num_bytes if reservation else 0) == expected_bytes
    assert config.additional_config["agla"]["matcher_device"] == device


def test_a_gpu_matcher_is_rejected_without_a_gpu(create_config, monkeypatch):
    monkeypatch.setattr(matcher_placement, "current_platform", FakePlatform(has_gpu=False))
    with pytest.raises(OptionError, match="vLLM found no GPU"):
        create_config({"matcher_device": "cuda:1"})


class FakePlatform:
    def __init__(self, has_gpu):
        self.is_cuda_alike = lambda: has_gpu
        self.device_count = lambda: 2
