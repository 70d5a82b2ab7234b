"""The check's model sizes and requests. Run as a script, it writes the models and the images."""

import itertools
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image

from agla_vllm.config import AglaConfig
from benchmarks import llava_shaped
from benchmarks.gpu_check.steps import REPOSITORY_ROOT
from benchmarks.speed.workload import BenchmarkRequest

HAS_GPU = torch.cuda.device_count() > 0
PAIRED_FRACTION = 0.14  # Of the short-answer requests. Their target_ratio assumes it.
OBJECT_NAMES = ("spoon", "dog", "dining table", "traffic light", "chair", "bottle", "car")
NUM_LAYERS, HIDDEN_SIZE = (32, 4096) if HAS_GPU else (2, 256)


@dataclass(frozen=True)
class Workload:
    name: str
    prompt: str  # May contain "{object}".
    max_tokens: int
    concurrency: int
    num_requests: int
    target_ratio: float | None = None  # Of lazy pairing's throughput to plain vLLM's.

    def build_requests(self, data_directory: Path) -> list[BenchmarkRequest]:
        """Return requests with a different image each."""
        names = itertools.islice(itertools.cycle(OBJECT_NAMES), self.num_requests)
        return [
            BenchmarkRequest((data_directory / f"{index}.jpg",), self.prompt.format(object=name))
            for index, name in enumerate(names)
        ]


QUESTION_PROMPT = "Is there a {object} in the image? Please answer this question with one word."
CAPTION_PROMPT = "Describe this image."
GPU_WORKLOADS = (
    Workload("Short answers", QUESTION_PROMPT, 2, 64, 512, target_ratio=0.85),
    Workload("Captions", CAPTION_PROMPT, 128, 1, 3, target_ratio=0.9),
    Workload("Captions", CAPTION_PROMPT, 128, 32, 64),
)
CPU_WORKLOADS = (
    Workload("Short answers", QUESTION_PROMPT, 2, 4, 7),
    Workload("Captions", CAPTION_PROMPT, 4, 1, 1),
    Workload("Captions", CAPTION_PROMPT, 4, 2, 2),
)
WORKLOADS = GPU_WORKLOADS if HAS_GPU else CPU_WORKLOADS


def write_images(data_directory: Path, num_images: int) -> None:
    """Write distinct 640x480 JPEG files, which are crops and rotations of one image."""
    source = Image.open(REPOSITORY_ROOT / "docs/photo.jpg").convert("RGB").resize((960, 960))
    for index in range(num_images):
        left, top = 37 * index % 320, 53 * index % 479
        image = source.rotate(90 * index).crop((left, top, left + 640, top + 480))
        image.save(data_directory / f"{index}.jpg", quality=90)


def main() -> None:
    data_directory, short_answers = Path(sys.argv[1]), WORKLOADS[0]
    write_images(data_directory, max(workload.num_requests for workload in WORKLOADS))
    llava_shaped.write_blip(str(data_directory / "matcher"), is_full_size=HAS_GPU)
    llava_shaped.write_llava(
        str(data_directory / "model"),
        NUM_LAYERS,
        HIDDEN_SIZE,
        short_answers.build_requests(data_directory),
        short_answers.max_tokens,
        AglaConfig().beta,
        PAIRED_FRACTION,
    )


if __name__ == "__main__":
    main()
