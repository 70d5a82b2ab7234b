"""Resolves a matcher's name to its checkpoint, and loads it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from transformers import AutoConfig, AutoImageProcessor, AutoTokenizer, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from agla_vllm.config import NO_MATCHER
from agla_vllm.errors import MatcherError
from agla_vllm.matching.batching import BatchedMatcher
from agla_vllm.matching.lavis import LavisCheckpointLoader
from agla_vllm.matching.matchers.base import Checkpoint, Matcher
from agla_vllm.registry import MATCHERS, get_matcher_class

MATCHER_MEMORY_REMEDY = (
    "Choose a smaller matcher with --agla-matcher, or move it with --agla-matcher-device "
    "(cpu, or cuda:N for a spare GPU) or --agla-matcher-ray"
)


class HFCheckpointLoader:
    """Loads a checkpoint in transformers' format, from the hub or from a directory."""

    def __init__(self, name_or_path: str) -> None:
        self.name_or_path = name_or_path
        config = AutoConfig.from_pretrained(name_or_path, trust_remote_code=False)
        classes = {cls.model_class.__name__: cls for cls in map(get_matcher_class, MATCHERS)}
        # SigLIP 2's config names no architecture, so use the class that AutoModel would.
        default_architecture = MODEL_MAPPING_NAMES.get(config.model_type, config.model_type)
        architecture = (config.architectures or [default_architecture])[0]
        if architecture not in classes:
            raise ValueError(
                f"architecture must be one of {', '.join(classes)}, got {architecture}"
            )
        self.matcher_class: type[Matcher] = classes[architecture]
        self.config: PreTrainedConfig = self.matcher_class.update_config(config)

    def load_checkpoint(self) -> tuple[Checkpoint, set[str]]:
        """Return the checkpoint, and the names of the weights that are missing from it."""
        model, loading_info = self.matcher_class.model_class.from_pretrained(
            self.name_or_path, config=self.config, dtype=torch.float32, output_loading_info=True
        )
        tokenizer = AutoTokenizer.from_pretrained(self.name_or_path)
        processor = AutoImageProcessor.from_pretrained(self.name_or_path)
        checkpoint = Checkpoint(model, tokenizer, processor.image_mean, processor.image_std)
        return checkpoint, set(loading_info["missing_keys"])


def get_weight_bytes(name: str) -> int:
    """Return the size of a matcher's float32 weights without loading them.

    This also makes an invalid `name` fail early.
    """
    with _open_loader(name) as loader, torch.device("meta"):
        model = loader.matcher_class.model_class(loader.config)
        return sum(torch.float32.itemsize * weight.numel() for weight in model.parameters())


# GradCAM cannot differentiate through tensors that were created under inference_mode.
@torch.inference_mode(False)
def load_matcher(name: str, device: str) -> Matcher:
    with _open_loader(name) as loader:
        checkpoint, missing_keys = loader.load_checkpoint()
        if missing_keys:
            raise ValueError(
                f"the checkpoint is missing {len(missing_keys)} weights, "
                f"such as {min(missing_keys)}"
            )
    # Outside `_open_loader`, so that a device error is not reported as an invalid checkpoint.
    return loader.matcher_class(checkpoint, device)


def start_matcher(
    name: str, device: str, batch_timeout_s: float, observe_batch: Callable[[int, int], None]
) -> BatchedMatcher:
    """Load a matcher for serving, and probe it so that one that cannot run fails at start-up."""
    try:
        matcher = load_matcher(name, device)
        matcher.probe()
    except (torch.OutOfMemoryError, torch.AcceleratorError) as error:
        # Creating a CUDA context on a full device raises AcceleratorError.
        raise MatcherError(
            f"Cannot start the AGLA matcher {name!r} on {device}: {str(error).splitlines()[0]}. "
            f"{MATCHER_MEMORY_REMEDY}, or lower --kv-cache-memory-bytes."
        ) from error
    return BatchedMatcher(matcher, batch_timeout_s=batch_timeout_s, observe_batch=observe_batch)


@contextmanager
def _open_loader(name: str) -> Iterator[HFCheckpointLoader | LavisCheckpointLoader]:
    """Yield the checkpoint loader for `name`, and wrap any exception in a `MatcherError`."""
    hub_names = {alias: hub_name for alias, (_, hub_name) in MATCHERS.items()}
    name_or_path = hub_names.get(name.lower(), os.path.expanduser(name))
    try:
        if name.lower() == NO_MATCHER:
            raise ValueError("the selected view requires a matcher")
        yield (
            LavisCheckpointLoader(name_or_path)
            if name_or_path.lower().endswith(".pth")
            else HFCheckpointLoader(name_or_path)
        )
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".")
        alternatives = [alias for alias, hub_name in hub_names.items() if hub_name != name_or_path]
        raise MatcherError(
            f"Cannot load the AGLA matcher {name_or_path!r}: {cause}. Choose another with "
            "--agla-matcher (`--matcher` for `agla view`, `matcher` in Python): "
            f"{', '.join(alternatives)}, a hub name, a checkpoint directory, or a LAVIS .pth file."
        ) from error
