"""Computes the paper's view with LAVIS, in LAVIS's virtualenv: `worker.py SIZE CHECKPOINT`.

Each line of stdin is a JSON list: an image path, a query and the path of the output .npz file.
"""

import json
import sys
import time
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import torch
from lavis.common.gradcam import getAttMap
from lavis.models import load_preprocess
from lavis.models.blip_models.blip_image_text_matching import BlipITM, compute_gradcam
from omegaconf import OmegaConf
from PIL import Image

VIEW_SIZE = 384


class LavisReference:
    def __init__(self, size: str, checkpoint: str) -> None:
        config = OmegaConf.load(BlipITM.default_config_path(size))
        # Load as a pre-trained checkpoint: only then does LAVIS resize the position embeddings.
        config.model.load_finetuned, config.model.pretrained = False, checkpoint
        self.model = BlipITM.from_config(config.model).eval()
        image_processors, text_processors = load_preprocess(config.preprocess)
        self.process_image, self.process_text = image_processors["eval"], text_processors["eval"]

    def compute_view(self, image: Image.Image, query: str) -> dict[str, Any]:
        start_time = time.perf_counter()
        pixel_values, text = self.process_image(image)[None], self.process_text(query)
        tokens = self.model.tokenizer(text, return_tensors="pt")
        (gradcams,), _ = compute_gradcam(self.model, pixel_values, text, tokens, block_num=6)
        grid = gradcams[1].numpy()  # The mean over words.
        with torch.no_grad():
            cosine = self.model(
                {"image": pixel_values, "text_input": text}, match_head="itc"
            ).item()

        pixels = np.array(image.resize((VIEW_SIZE, VIEW_SIZE)))
        heat = getAttMap(pixels, grid.copy(), blur=True, overlap=False)
        keep_ratio = min(1 - cosine / 2, 1 - 1e-5)
        pixels[heat < np.sort(heat, axis=None)[::-1][int(heat.size * keep_ratio)]] = 0
        latency_s = time.perf_counter() - start_time
        return {
            "grid": grid,
            "heat": heat,
            "cosine": cosine,
            "view": pixels,
            "latency_s": latency_s,
        }


if __name__ == "__main__":
    original_stdout = sys.stdout
    with redirect_stdout(sys.stderr):
        reference = LavisReference(*sys.argv[1:])
        for line in sys.stdin:
            image_path, query, output_path = json.loads(line)
            np.savez(
                output_path, **reference.compute_view(Image.open(image_path).convert("RGB"), query)
            )
            print("done", file=original_stdout, flush=True)
