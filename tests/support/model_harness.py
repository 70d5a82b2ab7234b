"""Runs a family's tiny model, and compares its tokens with the oracle's."""

import random
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np
from vllm import LLM

from agla_vllm import make_view
from benchmarks.tiny_models import make_test_image

from .engines import assert_no_leaks, get_scheduler, get_token_ids, make_params
from .oracle import Oracle

MAX_TOKENS = 20
QUERY = "w5 w9"
# With beta 0.9, the first step with several candidate tokens comes late.
ALPHA_BETA_VALUES = [(1.0, 0.1), (2.0, 0.5), (2.0, 0.9)]
IMAGE_SIZES = [(64, 32), (48, 48), (32, 64), (96, 64)]


def make_test_video(seed, fps=4.0):
    """Return 4 frames sampled from 40, and their metadata."""
    metadata = {"fps": fps, "duration": 40 / fps, "total_num_frames": 40, "do_sample_frames": False}
    metadata |= {"frames_indices": [0, 13, 26, 39], "video_backend": "opencv"}
    return np.stack([make_test_image(seed + i, (64, 32)) for i in range(4)]), metadata


def make_views(media, matcher, view="pixel", query=QUERY, view_size=None):
    def make_image_view(image):
        return make_view(image, query, matcher, view, view_size=view_size)

    views = {
        "image": list(map(make_image_view, media.get("image", ()))),
        "video": [(np.stack(list(map(make_image_view, f))), t) for f, t in media.get("video", ())],
    }
    return {modality: views.get(modality, items) for modality, items in media.items()}


@dataclass
class ModelHarness:
    placeholders: dict
    llm: LLM | None
    oracle: Oracle
    matcher: str

    def make_prompt_text(self, media, num_filler_words=0):
        modalities = (modality for modality, items in media.items() for _ in items)
        filler = "so " * num_filler_words
        return "".join(f"{filler}see{self.placeholders[name]}" for name in modalities) + "what?"

    def generate_outputs(self, requests):
        """Run `requests`, which are pairs of a prompt and its SamplingParams, in one batch."""
        return self.llm.generate(*map(list, zip(*requests, strict=True)), use_tqdm=False)

    def generate_paired_token(self, media, text=None, prompt_fields=None, **options):
        """Return the CompletionOutput of an eager request for one token."""
        prompt = {"prompt": text or self.make_prompt_text(media), "multi_modal_data": media}
        params = make_params(1, **{"agla_pairing": "eager", "agla_query": QUERY} | options)
        (output,) = self.generate_outputs([(prompt | (prompt_fields or {}), params)])
        return output.outputs[0]

    def make_cases(self, all_media, view="pixel", query=QUERY, view_size=None):
        """Return a lazy and an eager request per item of `all_media`, and the expected tokens."""
        requests, expected = [], []
        for i, (media, (alpha, beta)) in enumerate(zip(all_media, ALPHA_BETA_VALUES, strict=True)):
            text = self.make_prompt_text(media, i)
            views = make_views(media, self.matcher, view, query, view_size)
            result = self.oracle.decode_greedy(text, media, views, MAX_TOKENS, alpha, beta)
            options = {
                "agla_alpha": alpha,
                "agla_beta": beta,
                "agla_query": query,
                "agla_view": view,
            }
            if view_size:
                options["agla_view_size"] = view_size
            for pairing in ("lazy", "eager"):
                params = make_params(MAX_TOKENS, agla_pairing=pairing, **options)
                requests.append(({"prompt": text, "multi_modal_data": media}, params))
                expected.append(result)
        assert any(result.num_changed_tokens for result in expected)
        return requests, [result.tokens for result in expected]

    def assert_outputs_equal(self, requests, expected):
        """Check the tokens twice: the second run hits the prefix cache, with random rewinds."""
        rng, scheduler = random.Random(0), get_scheduler(self.llm)
        for probability in (0, 0.05):  # vLLM skips a request whose transfer is pending.
            scheduler._ec_transfer_pending = lambda *_, p=probability: rng.random() < p
            assert list(map(get_token_ids, self.generate_outputs(requests))) == expected
            assert_no_leaks(self.llm)
        del scheduler._ec_transfer_pending

    def assert_resized_views_are_accepted(self, media):
        """Check views of other token grids, in a prompt that has the tiles' separator."""
        text = f"\n{self.make_prompt_text(media)}\n"
        for view_size in (16, 80):
            output = self.generate_paired_token(media, text, agla_view_size=view_size)
            assert (output.finish_reason, output.stop_reason) == ("length", None)

    @contextmanager
    def record_embedding_counts(self):
        """Yield a list that gets each scheduled request's number of embeddings per item."""
        scheduler, embedding_counts = get_scheduler(self.llm), []
        add_request = scheduler.add_request

        def record_request(request):
            positions = [feature.mm_position for feature in request.mm_features]
            embedding_counts.append([position.get_num_embeds() for position in positions])
            add_request(request)

        with mock.patch.object(scheduler, "add_request", record_request):
            yield embedding_counts


def make_image_sets(count):
    """Return three `multi_modal_data` dicts, each with `count` images."""
    return [
        {"image": [make_test_image(i + 3 * j, IMAGE_SIZES[i + j]) for j in range(count)]}
        for i in range(3)
    ]
