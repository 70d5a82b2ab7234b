"""One evaluation run: loads its questions, collects the responses, and scores them."""

import argparse
import functools
import hashlib
import json
import os
import random
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any

from agla_vllm.config import PLUGIN_NAME, RequestOptions
from agla_vllm.evaluation import EvalError
from agla_vllm.evaluation.arms import parse_arms
from agla_vllm.evaluation.client import ChatClient, RequestFailedError
from agla_vllm.evaluation.dataset_io import build_chat_messages, validate_images
from agla_vllm.evaluation.request_runner import RESUME_HINT, RequestSender, send_requests
from agla_vllm.evaluation.scoring import Scores, estimate_metrics
from agla_vllm.evaluation.store import RequestKey, RunStore
from agla_vllm.evaluation.suites import SUITES
from agla_vllm.evaluation.suites.base import Judge, Question

# If a request omits these, vLLM takes them from the model's generation_config.json.
NEUTRAL_SAMPLING_PARAMS = {"top_k": -1, "min_p": 0, "repetition_penalty": 1}


class Run:
    def __init__(self, args: argparse.Namespace) -> None:
        """Read and validate every input file. Sends no request."""
        self.args = args
        self._send_requests = functools.partial(
            send_requests, concurrency=args.concurrency, skip_failed=args.skip_failed
        )
        self.arms = {arm.name: arm for arm in parse_arms(args.arms)}
        self.suite = SUITES[args.benchmark](args)
        self._judge = self.suite.create_judge()
        questions = [
            question
            for path in dict.fromkeys(args.questions)
            for question in self.suite.read_questions(path)
        ]
        if not questions:
            raise EvalError(f"found no questions in {', '.join(map(str, args.questions))}")
        self.questions = self.suite.finalize_questions(_sample_questions(questions, args.photos))
        self._digests = validate_images(question.image_path for question in self.questions)
        # Group by digest, not by path: MME has copies of one image in several subtasks.
        self._indices_by_image: dict[str, list[int]] = defaultdict(list)
        for index, question in enumerate(self.questions):
            self._indices_by_image[self._digests[question.image_path]].append(index)

    def get_seed(self, question_index: int) -> int:
        """Return a seed that every arm uses, so that arms differ only in their distributions."""
        return zlib.crc32(f"{self.args.seed} {question_index}".encode()) >> 1

    def collect_responses(self, store: RunStore) -> None:
        """Request the responses that `store` lacks. If it lacks none, no server is needed."""
        self._check_and_save_settings(store)
        # Ordered by image, so that the server encodes each image once.
        keys = [
            key for indices in self._indices_by_image.values() for key in self._get_keys(indices)
        ]
        # Connect to the judge first, so that a wrong judge fails before any answer is generated.
        request_judgement = self._connect_judge(self._judge, store, keys) if self._judge else None
        failures = (
            self._request_answers(store, keys) if store.answers.get_missing_keys(keys) else []
        )
        if request_judgement:
            answered_keys = [key for key in keys if key in store.answers.records]
            failures += self._send_requests(
                answered_keys, request_judgement, store.judgements, progress_label="Judgements"
            )
        if failures and not self.args.skip_failed:
            raise EvalError(
                f"{len(failures)} requests failed, so nothing is scored. The first was for "
                f"{failures[0]}. {RESUME_HINT}, or add --skip-failed to exclude their images."
            )

    def get_texts_to_score(self, store: RunStore) -> dict[RequestKey, str]:
        """Return the judgements if there is a judge, and otherwise the answers.

        An image is included only if every arm has a response to each of its questions.
        """
        response_log = store.judgements if self._judge else store.answers
        texts: dict[RequestKey, str] = {}
        for keys in map(self._get_keys, self._indices_by_image.values()):
            if not response_log.get_missing_keys(keys):
                texts |= {key: response_log.records[key]["text"].strip() for key in keys}
        if not texts:
            raise EvalError("every image has a failed request, so nothing is scored")
        return texts

    def compute_scores(self, texts: dict[RequestKey, str]) -> Scores:
        return {
            arm_name: estimate_metrics(
                [
                    self.suite.count_outcomes(
                        [(self.questions[index], texts[arm_name, index]) for index in indices]
                    )
                    for indices in self._indices_by_image.values()
                    if (arm_name, indices[0]) in texts
                ],
                self.suite.compute_metrics,
            )
            for arm_name in self.arms
        }

    def count_scored_images(self, texts: dict[RequestKey, str]) -> int:
        return len({self._digests[self.questions[index].image_path] for _, index in texts})

    def format_coverage(self, store: RunStore, texts: dict[RequestKey, str]) -> str:
        """Describe how much of the run was scored, skipped or truncated."""
        num_questions, num_images = len(texts) // len(self.arms), self.count_scored_images(texts)
        coverage = f"{num_questions} questions on {num_images} image{'s' * (num_images > 1)}."
        if num_skipped := len(self._indices_by_image) - num_images:
            coverage += f" {num_skipped} more images are excluded because their requests failed."
        records = store.answers.records
        if num_truncated := sum(records[key]["finish_reason"] == "length" for key in texts):
            coverage += f" {num_truncated} of {len(texts)} answers ended at --max-tokens."
        return coverage

    def _get_keys(self, question_indices: list[int]) -> list[RequestKey]:
        return [(arm_name, index) for index in question_indices for arm_name in self.arms]

    def _check_and_save_settings(self, store: RunStore) -> None:
        # The digest's inputs and the keyword names below are part of the format of run.json.
        digest_inputs = [
            (
                self._digests[question.image_path],
                question.text,
                self.suite.build_prompt(question),
                question.ground_truth,
                question.group,
            )
            for question in self.questions
        ]
        digest = hashlib.sha256(json.dumps(digest_inputs).encode()).hexdigest()
        store.check_and_save_settings(
            benchmark=self.args.benchmark,
            arms={
                name: {"temperature": arm.temperature, **arm.vllm_xargs}
                for name, arm in self.arms.items()
            },
            seed=self.args.seed,
            max_tokens=self.args.max_tokens,
            prompt=self.args.prompt,
            questions=len(self.questions),
            photos=len(self._indices_by_image),
            questions_and_photos_sha256=digest,
            **({"model": self.args.model} if self.args.model else {}),
        )

    def _create_client(self, url: str, url_flag: str, api_key_env_var: str) -> ChatClient:
        api_key = os.environ.get(api_key_env_var, "")
        return ChatClient(url, url_flag, api_key, self.args.retries, self.args.timeout)

    def _request_answers(self, store: RunStore, keys: list[RequestKey]) -> list[str]:
        """Request the missing answers. Returns a message for each request that failed."""
        client = self._create_client(self.args.base_url, "--base-url", "VLLM_API_KEY")
        model = self.args.model or client.get_model_name("--model")
        store.check_and_save_settings(model=model, server=client.get_agla_info())

        def request_answer(key: RequestKey) -> dict[str, Any]:
            arm_name, index = key
            arm, question = self.arms[arm_name], self.questions[index]
            query_xargs = (
                {RequestOptions.get_external_name("query"): question.text} if arm.uses_agla else {}
            )
            prompt = self.suite.build_prompt(question)
            response = client.create_completion(
                model=model,
                messages=build_chat_messages([question.image_path], prompt),
                max_tokens=self.args.max_tokens,
                temperature=arm.temperature,
                top_p=1,
                seed=self.get_seed(index),
                extra_body={"vllm_xargs": query_xargs | arm.vllm_xargs, **NEUTRAL_SAMPLING_PARAMS},
            )
            is_applied = bool((response[PLUGIN_NAME] or {}).get("applied"))
            if is_applied and not arm.uses_agla:
                raise EvalError(
                    f"the server applied AGLA to the arm {arm.name}, which sets {PLUGIN_NAME}=0"
                )
            if arm.uses_agla and not is_applied:
                raise EvalError(
                    f"the server did not apply AGLA to the arm {arm.name}. Install agla-vllm "
                    f"on the server, and start it with --{PLUGIN_NAME}."
                )
            return {"photo": question.image_path.name, "prompt": prompt, **response}

        return self._send_requests(keys, request_answer, store.answers, progress_label="Answers")

    def _connect_judge(
        self, judge: Judge, store: RunStore, keys: list[RequestKey]
    ) -> RequestSender:
        """Resolve and save the judge's settings. Returns a function that requests a judgement."""
        client = self._create_client(judge.url, "--judge-url", "JUDGE_API_KEY")
        if not store.judgements.records:  # No judgement depends on it, so the judge may change.
            store.settings.pop("judge", None)
        is_complete = not store.judgements.get_missing_keys(keys)
        stored_model = store.settings.get("judge", {}).get("model") if is_complete else None
        model = judge.model or stored_model or client.get_model_name("--judge-model")
        store.check_and_save_settings(judge={"model": model, "text_only": judge.is_text_only})

        def request_judgement(key: RequestKey) -> dict[str, Any]:
            _, index = key
            answer = store.answers.records[key]["text"]
            response = client.create_completion(
                model=model,
                messages=judge.build_messages(self.questions[index], answer),
                temperature=0,
                # Disable AGLA with a header, since other APIs reject unknown body fields.
                extra_headers={f"x-{PLUGIN_NAME}": "0"},
            )
            try:
                judge.validate_judgement(response["text"])
            except ValueError as error:
                raise RequestFailedError(str(error)) from None
            return {"text": response["text"]}

        return request_judgement


def _sample_questions(questions: list[Question], num_images: int | None) -> list[Question]:
    """Return the questions about `num_images` images, or all of them if it is None.

    The sample is deterministic, and contains every smaller sample.
    """

    def get_sort_key(image_path: Path) -> float:
        return random.Random(image_path.name).random()

    image_paths = dict.fromkeys(question.image_path for question in questions)
    sampled_paths = set(sorted(image_paths, key=get_sort_key)[:num_images])
    return [question for question in questions if question.image_path in sampled_paths]
