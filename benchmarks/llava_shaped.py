"""Write a model with LLaVA-1.5-7B's shapes and random weights, then run the speed benchmark on it.

Random logits are nearly uniform, so they are scaled until a given fraction of the requests needs a
sibling. Other arguments are passed to `benchmarks.speed`.
"""

import argparse
import gc
import math
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers as hf

from agla_vllm.config import AglaConfig
from agla_vllm.matching.images import to_rgb
from benchmarks import tiny_models
from benchmarks.speed import __main__ as speed
from benchmarks.speed.hf_runner import DEVICE, HFModel
from benchmarks.speed.workload import BenchmarkRequest, read_requests

VOCAB_SIZE = 32_064
DTYPE = torch.float16 if DEVICE == "cuda" else torch.float32
MAX_CALIBRATION_REQUESTS = 200  # The logits' scale is computed from these.


def _get_sizes(
    hidden_size: int, intermediate_size: int, head_size: int, num_layers: int
) -> dict[str, int]:
    return {
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_hidden_layers": num_layers,
        "num_attention_heads": max(hidden_size // head_size, 1),
    }


def build_model(
    directory: str, num_layers: int, hidden_size: int, requests: list[BenchmarkRequest]
) -> HFModel:
    """Write the processor to `directory`, and return a random model whose weights are unsaved."""
    tiny_models.write_llava(directory)  # For its chat template and its tokenizer of numbered words.
    processor = hf.AutoProcessor.from_pretrained(directory)
    processor.image_processor = hf.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size=336)
    processor.patch_size = 14
    words = sorted({word for request in requests for word in request.text.split()})
    # Unknown words map to one token, which would make all questions identical.
    processor.tokenizer.add_tokens(words[: VOCAB_SIZE // 2])
    processor.tokenizer.add_tokens([f"x{i}" for i in range(len(processor.tokenizer), VOCAB_SIZE)])
    processor.save_pretrained(directory)

    vision_sizes = _get_sizes(hidden_size // 4, hidden_size, 64, max(num_layers * 3 // 4, 2))
    text_sizes = _get_sizes(hidden_size, hidden_size * 43 // 16, 128, num_layers)
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(image_size=336, patch_size=14, **vision_sizes),
        text_config=hf.LlamaConfig(
            vocab_size=VOCAB_SIZE, max_position_embeddings=4096, **text_sizes
        ),
        image_token_index=processor.image_token_id,
    )
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = hf.AutoModelForImageTextToText.from_config(config, dtype=DTYPE).eval()
    model.lm_head.weight.data[:4] = 0  # So that no special token is generated.
    return HFModel(model, processor)


def scale_logits(
    model: HFModel,
    requests: list[BenchmarkRequest],
    max_tokens: int,
    beta: float,
    paired_fraction: float,
) -> None:
    """Scale `lm_head` so that `paired_fraction` of the requests need a sibling.

    Greedy tokens do not depend on the scale. A request needs a sibling if the smallest margin
    between its top two logits is at most -log(beta).
    """
    min_margins = []
    for request in requests[:MAX_CALIBRATION_REQUESTS]:
        steps = model.generate_logits(list(map(to_rgb, request.image_paths)), request.text)
        token_id, margins = None, []
        for _ in range(max_tokens):
            (top1_logit, top2_logit), (top1_token_id, _) = steps.send(token_id).topk(2)
            margins.append(float(top1_logit - top2_logit))
            token_id = int(top1_token_id)
        min_margins.append(min(margins))
    if not (margin_threshold := np.quantile(min_margins, paired_fraction)):
        raise SystemExit(
            f"The fraction of requests with tied logits exceeds --share-in-doubt "
            f"({paired_fraction}). Raise it, or lower --max-tokens ({max_tokens})."
        )
    model.model.lm_head.weight.data *= -math.log(beta) / margin_threshold


def write_llava(
    directory: str,
    num_layers: int,
    hidden_size: int,
    requests: list[BenchmarkRequest],
    max_tokens: int,
    beta: float,
    paired_fraction: float,
) -> None:
    """Write a model on which `paired_fraction` of these requests need a sibling."""
    model = build_model(directory, num_layers, hidden_size, requests)
    scale_logits(model, requests, max_tokens, beta, paired_fraction)
    tiny_models.save_llava(model.model, directory)


def write_blip(directory: str, is_full_size: bool) -> None:
    """Write a matcher with random weights, in the shapes of BLIP-ITM large or a tiny one."""
    tiny_models.write_blip(directory)  # For its tokenizer and its image processor.
    if is_full_size:
        vision = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
        vision |= {"num_hidden_layers": 24, "image_size": 384, "patch_size": 16}
        config = hf.BlipConfig(
            vision_config=vision | {"initializer_range": 0.02},
            text_config={"encoder_hidden_size": 1024},
        )
        with torch.device(DEVICE):
            hf.BlipForImageTextRetrieval(config).save_pretrained(directory)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--share-in-doubt",
        dest="paired_fraction",
        type=float,
        default=0.14,
        help="The fraction of requests that need a sibling. Default: %(default)s.",
    )
    parser.add_argument("--layers", type=int, default=32, help="Default: %(default)s.")
    parser.add_argument(
        "--width", type=int, default=4096, help="Hidden size. Default: %(default)s."
    )
    args, speed_argv = parser.parse_known_args(argv)
    # A random model never emits EOS, and over many steps its smallest margin is a rounding error.
    speed_argv = ["--max-tokens", "2", *speed_argv]
    with tempfile.TemporaryDirectory() as parent_directory:
        directory = str(Path(parent_directory, f"llava-{args.layers}x{args.width}-random"))
        speed_args = speed.parse_args([directory, *speed_argv])
        requests, beta = read_requests(speed_args), AglaConfig.parse(speed_args.agla).beta
        if not 0 < args.paired_fraction <= 1:
            parser.error(f"--share-in-doubt must be in (0, 1], got {args.paired_fraction}")
        if not 0 < beta < 1:
            parser.error(f"in --agla, beta must be in (0, 1), got {beta}")
        max_tokens, paired_fraction = speed_args.max_tokens, args.paired_fraction
        write_llava(directory, args.layers, args.width, requests, max_tokens, beta, paired_fraction)
        gc.collect()
        torch.cuda.empty_cache()
        speed.main([directory, *speed_argv])


if __name__ == "__main__":
    main()
