"""Ask one question about each image in a directory, with AGLA, on a running Ray cluster.

python examples/ray_data.py MODEL IMAGE_DIRECTORY OUTPUT_DIRECTORY --address HOST:PORT
"""

import argparse
import io
import json
from pathlib import Path
from typing import Any

import ray
from PIL import Image


class Predictor:
    """One replica: an engine and its matcher."""

    def __init__(
        self, model: str, engine_args: dict[str, Any], question: str, max_tokens: int
    ) -> None:
        from vllm import LLM, SamplingParams

        self.llm, self.question = LLM(model, **engine_args), question
        self.sampling_params = SamplingParams(temperature=0, max_tokens=max_tokens)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        chats, results = {}, {}
        for index, image_bytes in enumerate(batch["bytes"]):
            try:
                chats[index] = self.build_messages(image_bytes)
            except Exception as error:  # Pillow raises many types, and any would fail the job.
                error_type = type(error).__name__
                results[index] = "", f"Not an image, or damaged or too large ({error_type})"
        if chats:
            results.update(zip(chats, self.generate_answers(list(chats.values())), strict=True))
        answers, errors = zip(*(results[index] for index in sorted(results)), strict=True)
        return {"path": batch["path"], "answer": list(answers), "error": list(errors)}

    def generate_answers(self, chats: list[Any]) -> list[tuple[str, str]]:
        """Return (answer, error) per chat. A batch that vLLM rejects is bisected and retried."""
        from vllm.exceptions import VLLMError

        try:
            outputs = self.llm.chat(chats, self.sampling_params, use_tqdm=False)
        except (OSError, ValueError, VLLMError) as error:
            if middle := len(chats) // 2:
                return self.generate_answers(chats[:middle]) + self.generate_answers(chats[middle:])
            return [("", str(error))]
        choices = (output.outputs[0] for output in outputs)
        return [
            ("", choice.stop_reason) if choice.finish_reason == "error" else (choice.text, "")
            for choice in choices
        ]

    def build_messages(self, image_bytes: bytes) -> list[dict[str, Any]]:
        (image := Image.open(io.BytesIO(image_bytes))).load()
        parts = [{"type": "image_pil", "image_pil": image}, {"type": "text", "text": self.question}]
        return [{"role": "user", "content": parts}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("image_directory", type=Path, help="Must be readable from every node.")
    parser.add_argument("output_directory", type=Path, help="A new directory for JSON lines.")
    parser.add_argument("--address", required=True, help="The cluster's HOST:PORT.")
    parser.add_argument("--question", default="Describe this image.")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument(
        "--replicas", type=int, default=1, help="Each uses one GPU, if the cluster has any."
    )
    parser.add_argument("--matcher", default="siglip")
    parser.add_argument(
        "--engine", type=json.loads, default={}, help="vLLM's engine arguments, as JSON."
    )
    args = parser.parse_args()
    if args.output_directory.exists():
        parser.error(f"output_directory {args.output_directory} exists; specify a new directory")

    ray.init(args.address)
    engine_args = args.engine
    agla_options = engine_args.setdefault("additional_config", {}).setdefault("agla", {})
    agla_options.setdefault("matcher", args.matcher)
    dataset = ray.data.read_binary_files(
        str(args.image_directory.resolve()),
        include_paths=True,
        file_extensions=[suffix[1:] for suffix in Image.registered_extensions()],
    )
    dataset.map_batches(
        Predictor,
        fn_constructor_args=(args.model, engine_args, args.question, args.max_tokens),
        compute=ray.data.ActorPoolStrategy(size=args.replicas),
        num_gpus=int("GPU" in ray.cluster_resources()),
        batch_size=64,
    ).write_json(str(args.output_directory.resolve()))


if __name__ == "__main__":
    main()
