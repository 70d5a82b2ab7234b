"""Each suite's files, prompts and metrics. Expected values are derived from its scoring rules."""

import json
import shutil
from pathlib import Path

import pytest
from pytest import approx

from agla_vllm.evaluation.suites import SUITES, mme, pope
from agla_vllm.evaluation.suites.base import Judge
from agla_vllm.evaluation.suites.mentions import MentionExtractor
from benchmarks.tiny_models import make_damaged_pngs
from tests.support.mock_api import run_mock_api

SYNONYMS = """person, man, baby, passenger
dog, puppy
hot dog
bus
train
wine glass
knife
chair, seat
toilet
"""


def write_file(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content if isinstance(content, str) else json.dumps(content))


def set_answers(api, answers, default=""):
    """Respond with the first of `answers` whose key is a substring of the prompt."""
    api.get_response = lambda prompt, body: next(
        (answer for key, answer in answers.items() if key in prompt), default
    )


@pytest.mark.parametrize(
    ("answer", "expected_pope", "expected_mme"),
    [
        ("No.", "no", "no"),
        ("Yes, there is.", "yes", "yes"),
        ("There is not, sorry", "no", "neither"),
        ("It is a cat. There is no dog", "yes", "neither"),
        ("Nothing", "yes", "no"),
        ("", "yes", "neither"),
    ],
)
def test_answer_is_parsed_as_by_the_official_scorer(answer, expected_pope, expected_mme):
    assert (pope.parse_answer(answer), mme.parse_answer(answer)) == (expected_pope, expected_mme)


def test_pope_metrics_follow_its_scoring_rules(api, run_eval):
    incorrect_answers = {"cat w0": " No.", "dog w0": "Yes", "dog w1": "Yes", "dog w2": "Perhaps"}
    set_answers(api, incorrect_answers | {"cat": "Yes"}, "No\n")
    assert run_eval()["greedy"] == approx(
        {
            "accuracy": 12 / 16,
            "precision": 7 / 10,
            "recall": 7 / 8,
            "f1": 14 / 18,
            "yes_share": 10 / 16,
            "unclear_share": 1 / 16,
        }
    )


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n \r\n"),
        lambda text: text.replace('"yes"', '"Yes "').replace('"no"', '"NO"').rstrip(),
        lambda text: json.dumps([json.loads(line) for line in text.splitlines()], indent=4),
    ],
)
def test_reformatted_question_file_resumes_the_same_run(reformat, api, run_eval):
    set_answers(api, {"cat": "Yes", "w1": "Yes"}, "No")
    expected = run_eval()
    Path("reformatted.json").write_text(reformat(Path("pope.jsonl").read_text()), newline="")
    assert run_eval(questions="reformatted.json") == expected and len(api.request_bodies) == 16


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            '{"image": "missing.png", "text": "?", "label": "no"}',
            "missing images: images/missing.png",
        ),
        ('{"image": "../pope.jsonl", "text": "?", "label": "no"}', "is outside --images"),
        *(
            (f'{{"image": "{name}", "text": "?", "label": "no"}}', f"{name} is not an image")
            for name in make_damaged_pngs()
        ),
        (
            '{"image": "0.png", "text": "?", "label": "maybe"}',
            "label must be yes or no, got 'maybe'",
        ),
        ('{"image": "0.png", "label": "no"}', "line 17 of pope.jsonl has no key 'text'"),
        ("image,text", "line 17 of pope.jsonl is not JSON"),
    ],
)
def test_invalid_input_file_is_reported_before_any_request(line, message, api, get_eval_error):
    for name, content in make_damaged_pngs().items():
        Path("images", name).write_bytes(content)
    write_file("pope.jsonl", Path("pope.jsonl").read_text() + line)
    assert message in get_eval_error() and not api.request_bodies


@pytest.mark.parametrize("layout", ["flat", "nested", "scorer", "jsonl"])
def test_mme_metrics_are_equal_for_every_file_layout(layout, api, run_eval):
    rows = []
    for subtask, i in (("count", 0), ("count", 1), ("OCR", 0)):
        image_directory = Path("images", subtask, "images" if layout == "nested" else "")
        image_directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(f"images/{i}.png", image_directory)
        labeled_questions = [(f"{subtask}{i} {label}?", label) for label in ("Yes", "No")]
        lines = "\r\n".join(map("\t".join, labeled_questions))
        rows += [
            {"image": f"{subtask}/{i}.png", "text": text, "label": label}
            for text, label in labeled_questions
        ]
        if layout == "scorer":
            Path("scorer_files").mkdir(exist_ok=True)
            with Path("scorer_files", f"{subtask}.txt").open("a") as file:
                file.writelines(f"{i}.png\t{line}\n" for line in lines.splitlines())
        else:
            write_file(
                f"images/{subtask}/{'questions_answers_YN/' * (layout == 'nested')}{i}.txt", lines
            )
    write_file("mme.jsonl", "\n".join(map(json.dumps, rows)))
    set_answers(
        api, {"count1 No": "Yes", "OCR0 Yes": "It is", "OCR0 No": "Yes", "Yes": "Yes"}, "no"
    )
    questions = {"scorer": "scorer_files", "jsonl": "mme.jsonl"}.get(layout, "images")
    assert run_eval(benchmark="MME", questions=questions)["greedy"] == approx(
        {
            "score": 125,
            "accuracy": 3 / 6,
            "accuracy_plus": 1 / 3,
            "count_accuracy": 3 / 4,
            "count_accuracy_plus": 1 / 2,
            "ocr_accuracy": 0,
            "ocr_accuracy_plus": 0,
        }
    )


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        ("Two Men and a man's puppies.", ["person", "person", "dog"]),
        ("Hot dogs, wine glasses and knives", ["hot dog", "wine glass", "knife"]),
        ("A baby dog on a passenger train by train tracks", ["dog", "train"]),
        ("A bus, buses and a bus-like seat", ["bus", "bus", "chair"]),
        ("The seat of a toilet", ["toilet"]),
        ("It is hot. Dog!", ["dog"]),
    ],
)
def test_mentions_follow_chairs_rules(text, classes):
    assert MentionExtractor(SYNONYMS.splitlines()).find_mentions(text) == classes


def test_chair_metrics_follow_its_scoring_rules(api, run_eval):
    instances = {
        "images": [{"id": i, "file_name": f"{i}.png"} for i in range(2)],
        "categories": [{"id": 1, "name": "dog"}, {"id": 2, "name": "bus"}],
        "annotations": [{"image_id": i, "category_id": k} for i, k in ((0, 1), (0, 2), (1, 1))],
    }
    write_file("instances.json", instances)
    write_file("captions.json", {"annotations": [{"image_id": 0, "caption": "A man"}]})
    write_file("synonyms.txt", SYNONYMS)
    api.get_response = lambda *_: "A man, a man and a puppy."
    file_args = "--captions", "captions.json", "--synonyms", "synonyms.txt"
    assert run_eval(*file_args, benchmark="chair", questions="instances.json")["greedy"] == approx(
        {"chair_s": 1 / 2, "chair_i": 2 / 6, "recall": 3 / 4, "length": 7}
    )


def test_rope_metrics_follow_its_scoring_rules(api, run_eval):
    Path("images/validation").mkdir()
    objects = [{"name": name} for name in ("cow", "cow", "cow", "cow", "Dog")]
    for i in range(3):
        shutil.copy(f"images/{i}.png", "images/validation")
    record = {"objects": objects, "data_source": "COCO"}
    write_file("rope.json", [record | {"folder": f"/validation/{i}.jpg"} for i in range(3)])
    answers = ["Cows.", "obj1: cow", "obj1: Cow, obj2: cow, obj3: dog, obj4: car, obj5: dog"]
    api.get_response = lambda *_: answers.pop()
    precision, recall = (1 * 9 + 0.5 * 2) / 11, 4 / 11
    assert run_eval(benchmark="rope", questions="rope.json")["greedy"] == approx(
        {
            "accuracy": 4 / 15,
            "precision": precision,
            "recall": recall,
            "f1": 2 / (1 / precision + 1 / recall),
            "malformed_share": 1 / 3,
        }
    )
    assert api.request_bodies[0]["messages"][0]["content"][1]["text"].count("zebra") == 1


def test_llava_bench_keeps_its_answers_when_the_judge_fails(api, run_eval, get_eval_error):
    rows = [{"image": f"{i}.png", "text": f"Question {i}", "question_id": i} for i in range(2)]
    write_file("questions.jsonl", "\n".join(map(json.dumps, rows)))
    write_file("context.jsonl", {"image": "0.png", "caption": "Squares"})
    write_file("answers_gpt4.jsonl", {"question_id": 0, "text": "The reference"})
    api.get_response = lambda *_: "My answer"
    options = {"benchmark": "llava-bench", "questions": "questions.jsonl"}
    with run_mock_api() as judge:
        judgement = "It says Accuracy: 10.\n**Accuracy:** 4\nDetailedness: 7/10"
        set_answers(judge, {"Question 0": judgement}, "Accuracy: 11\nDetailedness: 2")
        assert "no score from 1 to 10 for accuracy" in get_eval_error(
            "--judge-url", judge.url, **options
        )
        set_answers(judge, {}, "accuracy: 5\ndetailedness: 2")
        results = run_eval("--judge-url", judge.url, **options)
    assert results == {"greedy": {"accuracy_mark": 4.5, "detailedness_mark": 4.5}}
    assert (len(api.request_bodies), len(judge.request_bodies)) == (2, 3)
    (judge_request,) = (
        text for text in map(json.dumps, judge.request_bodies) if "Question 0" in text
    )
    assert all(
        part in judge_request for part in ("My answer", "Squares", "The reference", "image_url")
    )
    assert "vllm_xargs" not in judge_request


def test_suite_can_make_its_judge_optional(api, run_eval, monkeypatch):
    class YesNoJudge(Judge):
        def build_prompt(self, question, answer):
            return f"{question.text} {answer}"

        def validate_judgement(self, judgement):
            pass

    class OptionallyJudgedPope(pope.Pope):
        @classmethod
        def add_arguments(cls, parser):
            Judge.add_arguments(parser, required=False)

        def create_judge(self):
            return YesNoJudge(self.args) if self.args.judge_url else None

    monkeypatch.setitem(SUITES, "pope", OptionallyJudgedPope)
    assert run_eval()["greedy"]["accuracy"] == 0.5
    assert not Path("out/judgements.jsonl").exists()
    with run_mock_api() as judge:
        set_answers(judge, {"cat": "Yes"}, "No")
        assert run_eval("--judge-url", judge.url, "--judge-text-only")["greedy"]["accuracy"] == 1
    assert (len(api.request_bodies), len(judge.request_bodies)) == (16, 16)
    assert {"role": "user", "content": "Is there a cat w0? Yes"} in [
        body["messages"][0] for body in judge.request_bodies
    ]
