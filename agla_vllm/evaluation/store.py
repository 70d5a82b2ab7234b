"""A run's output directory: its settings, and each response, written as soon as it arrives."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from agla_vllm.evaluation import EvalError
from agla_vllm.evaluation.dataset_io import read_json, read_records, wrap_parse_errors

FORMAT_VERSION = 1
RUN_FILE = "run.json"
ANSWERS_FILE = "answers.jsonl"
JUDGEMENTS_FILE = "judgements.jsonl"
RESULTS_FILE = "results.json"
DIFFERENCES_FILE = "differences.json"
REPORT_FILE = "report.html"
OUTPUT_FILES = (ANSWERS_FILE, JUDGEMENTS_FILE, RESULTS_FILE, DIFFERENCES_FILE, REPORT_FILE)

RequestKey = tuple[str, int]  # An arm's name, and a question's index in the run.


class ResponseLog:
    """An append-only JSON Lines file with one record per response."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.records: dict[RequestKey, dict[str, Any]] = {}
        if not path.exists():
            return
        content = path.read_bytes()
        # The process was killed during a write, or an editor removed the final newline.
        if unterminated_line := content.rpartition(b"\n")[2]:
            with path.open("ab") as file:
                if _is_json(unterminated_line):
                    file.write(b"\n")
                else:
                    file.truncate(len(content) - len(unterminated_line))
        for location, record in read_records(path):
            with wrap_parse_errors(location):  # Reading "text" rejects a record that lacks it.
                self.records[record["arm"], record["question"]] = record | {"text": record["text"]}

    def get_missing_keys(self, keys: list[RequestKey]) -> list[RequestKey]:
        return [key for key in keys if key not in self.records]

    def add_record(self, key: RequestKey, fields: dict[str, Any]) -> None:
        arm_name, question_index = key
        self.records[key] = record = {"arm": arm_name, "question": question_index, **fields}
        with self._path.open("a") as file:
            file.write(json.dumps(record) + "\n")


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True


class RunStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.settings: dict[str, Any] = {}
        if (run_path := directory / RUN_FILE).exists():
            stored_run = read_json(run_path)
            with wrap_parse_errors(str(run_path)):
                if stored_run["format"] != FORMAT_VERSION:
                    raise EvalError(
                        f"{directory} is in format {stored_run['format']}; upgrade agla-vllm"
                    )
                self.settings = stored_run["settings"]
        elif existing := [name for name in OUTPUT_FILES if (directory / name).exists()]:
            raise EvalError(
                f"{directory} contains {existing[0]} but no {RUN_FILE}; "
                "set --out to another directory"
            )
        self.answers = ResponseLog(directory / ANSWERS_FILE)
        self.judgements = ResponseLog(directory / JUDGEMENTS_FILE)
        if not self.answers.records:  # No answer depends on the settings, so they may change.
            self.settings = {}

    def check_and_save_settings(self, **settings: Any) -> None:
        """Save new settings. Raises EvalError if one differs from its stored value."""
        settings = json.loads(json.dumps(settings))
        for name, value in settings.items():
            if (stored_value := self.settings.get(name, value)) != value:
                stored_text = json.dumps(stored_value, ensure_ascii=False)
                new_text = json.dumps(value, ensure_ascii=False)
                is_short = len(stored_text + new_text) < 240
                detail = f"stored {stored_text}, got {new_text}" if is_short else f"see {RUN_FILE}"
                raise EvalError(
                    f"{self.directory} contains a run with different settings: {name} ({detail}). "
                    "Resume with the stored settings, or set --out to another directory."
                )
        if settings.keys() - self.settings.keys():
            self.settings |= settings
            self.write_json(RUN_FILE, {"format": FORMAT_VERSION, "settings": self.settings})

    def write_text(self, file_name: str, text: str) -> None:
        """Write a file atomically."""
        temporary_path = self.directory / f".{file_name}.part"
        temporary_path.write_text(text, "utf-8", errors="xmlcharrefreplace")
        temporary_path.replace(self.directory / file_name)

    def write_json(self, file_name: str, content: Any) -> None:
        self.write_text(file_name, json.dumps(content, indent=2) + "\n")


@contextmanager
def open_store(directory: Path) -> Iterator[RunStore]:
    """Create `directory` if necessary, and lock it against other runs."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock").acquire(blocking=False)
    except Timeout:
        raise EvalError(
            f"another run is writing to {directory}; wait for it, or set --out to another directory"
        ) from None
    with lock:
        yield RunStore(directory)
