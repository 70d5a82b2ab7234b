"""The soak run's requests, and the client that sends them."""

import asyncio
import functools
import random
from dataclasses import dataclass, field
from typing import Any

import openai

from benchmarks.tiny_models import make_test_image
from tests.support.server import make_user_message

NUM_IMAGES = 128
DISCONNECT_RATIO = 0.10
INVALID_RATIO = 0.05
FAULT_RATIO = 0.01
HANG_INTERVAL = 1000  # In requests. Each hang blocks the matcher until its timeout.
INVALID_XARGS: list[dict[str, Any]] = [
    {"agla_beta": 7},
    {"agla_color": 1},
    {"agla_metadata": [2, 0]},
    {"agla_view": "x"},
    {"agla_query": 7},
]


@dataclass
class SoakRequest:
    image_seeds: tuple[int, ...]
    text: str
    max_tokens: int
    xargs: dict[str, Any]
    options: dict[str, Any]
    body: dict[str, Any]
    is_greedy: bool
    scenario: str  # "success", "disconnect", "invalid" or "fault".
    timeout_ratio: float  # When it disconnects, as a fraction of the last response's latency.
    tokens: dict[int, list[int]] = field(default_factory=dict)  # By choice.
    response_info: dict[str, bool] | None = None
    error: str | None = None


def make_random_request(rng: random.Random, index: int) -> SoakRequest:
    xargs: dict[str, Any] = {
        "agla": int(rng.random() > 0.15),
        "agla_beta": rng.choice([0.1, 0.5, 0.9]),
        "agla_pairing": rng.choice(["auto", "lazy", "eager"]),
        "agla_view": rng.choice(["pixel", "pixel", "zoom"]),
    }
    image_seeds = tuple(rng.sample(range(NUM_IMAGES), rng.choices([0, 1, 2], [1, 8, 1])[0]))
    is_greedy, choices = rng.random() > 0.15, rng.choices([1, 2], [9, 1])[0]
    # vLLM rejects several choices at temperature 0.
    temperature = int(choices > 1 or not is_greedy)
    options = {"stream": rng.random() < 0.5, "n": choices, "temperature": temperature}
    body: dict[str, Any] = {"cache_salt": rng.choice("ab"), "top_k": 1 if is_greedy else 20}
    body["request_id"] = f"soak{index}"

    probabilities = {
        "disconnect": DISCONNECT_RATIO,
        "invalid": INVALID_RATIO,
        "fault": FAULT_RATIO,
        "success": 1 - DISCONNECT_RATIO - INVALID_RATIO - FAULT_RATIO,
    }
    (scenario,) = rng.choices(list(probabilities), list(probabilities.values()))
    is_hang = index % HANG_INTERVAL == 100
    if scenario == "fault" or is_hang:
        scenario, image_seeds = "fault", image_seeds or (0,)
        query = "hang" if is_hang else rng.choice(["raise", "oom"])
        xargs |= {"agla": 1, "agla_pairing": "eager", "agla_query": query}
    elif scenario == "invalid":
        xargs |= rng.choice(INVALID_XARGS)
    text, max_tokens = f"w{rng.randrange(4)}", rng.choice([1, 2, 4, 8, 24])
    return SoakRequest(
        image_seeds, text, max_tokens, xargs, options, body, is_greedy, scenario, rng.random() ** 2
    )


@functools.cache
def _make_message(text: str, image_seeds: tuple[int, ...]) -> Any:
    return make_user_message(text, *map(make_test_image, image_seeds))


class SoakClient:
    def __init__(self, url: str, model: str) -> None:
        self._client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        self._model = model
        self._last_latency_s = 1.0

    async def send_request(self, request: SoakRequest) -> None:
        clock = asyncio.get_running_loop().time
        start = clock()
        disconnects = request.scenario == "disconnect"
        timeout_s = request.timeout_ratio * self._last_latency_s if disconnects else None
        try:
            async with asyncio.timeout(timeout_s):
                await self._read_response(request)
            if request.scenario == "success":
                self._last_latency_s = clock() - start
        except TimeoutError:
            request.error = "disconnected"
        except openai.APIError as error:
            request.error = error.message

    async def _read_response(self, request: SoakRequest) -> None:
        response = await self._client.chat.completions.create(
            model=self._model,
            messages=[_make_message(request.text, request.image_seeds)],
            max_tokens=request.max_tokens,
            extra_body={"vllm_xargs": request.xargs, "return_token_ids": True, **request.body},
            **request.options,
        )
        if not request.options["stream"]:
            return _record_response(request, response)
        async with response:
            async for chunk in response:
                _record_response(request, chunk)


def _record_response(request: SoakRequest, response: Any) -> None:
    request.response_info = getattr(response, "agla", None)
    for choice in response.choices:
        request.tokens.setdefault(choice.index, []).extend(getattr(choice, "token_ids", None) or ())
