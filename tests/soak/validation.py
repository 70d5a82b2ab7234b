"""Classifies each request's outcome by comparing its response with the oracle."""

import functools

from agla_vllm import make_view
from benchmarks.tiny_models import make_test_image
from tests.soak.load import SoakRequest
from tests.support.oracle import Oracle

INCORRECT = "INCORRECT"


class ResponseValidator:
    def __init__(self, model: str, matcher: str) -> None:
        self._oracle, self._matcher = Oracle(model), matcher
        self._get_expected = functools.cache(self._run_oracle)

    def __call__(self, request: SoakRequest) -> str:
        """Return the outcome, which starts with INCORRECT if the server is at fault."""
        if request.error is None:
            return self._validate_response(request)
        if request.error == "disconnected":
            return request.error
        if request.scenario == "invalid" and "agla" in request.error.lower():
            return "rejected"
        if request.scenario == "fault" and "AGLA view" in request.error:
            return "failed by its injected fault"
        return f"{INCORRECT}: {request.error}"

    def _validate_response(self, request: SoakRequest) -> str:
        applies = bool(request.image_seeds and request.xargs["agla"])
        if request.scenario in ("invalid", "fault"):
            return f"{INCORRECT}: a request that must fail succeeded"
        if request.response_info is None or request.response_info["applied"] != applies:
            return f"{INCORRECT}: reported {request.response_info}"
        if not request.is_greedy:
            return "sampled"
        view, beta = (
            (request.xargs["agla_view"], request.xargs["agla_beta"]) if applies else ("centre", 1)
        )
        tokens, needs_sibling = self._get_expected(
            request.image_seeds, request.text, view, beta, request.max_tokens
        )
        if list(request.tokens.values()) != [tokens] * request.options["n"]:
            return f"{INCORRECT}: differs from the oracle"
        pairing = request.xargs["agla_pairing"] if applies else "lazy"
        allowed_values = {"lazy": [needs_sibling], "eager": [True], "auto": [needs_sibling, True]}
        if request.response_info["paired"] not in allowed_values[pairing]:
            return f"{INCORRECT}: reported {request.response_info}"
        return "equal to the oracle"

    def _run_oracle(
        self, image_seeds: tuple[int, ...], text: str, view: str, beta: float, max_tokens: int
    ) -> tuple[list[int], bool]:
        images = [make_test_image(seed) for seed in image_seeds]
        views = [make_view(image, text, self._matcher, view) for image in images]
        prompt = f"{'<image> ' * len(images)}{text} w0"
        result = self._oracle.decode_greedy(
            prompt, images or None, views or None, max_tokens, beta=beta
        )
        return result.tokens, result.first_ambiguous_step is not None
