"""Reads question files and images. Each error names the file or the line that caused it."""

import base64
import hashlib
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image

from agla_vllm.evaluation import EvalError
from agla_vllm.utils.image_errors import wrap_image_decode_errors

MAX_LISTED_PATHS = 5

Row = tuple[str, Any]  # A location for error messages, and the content at that location.


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise EvalError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_lines(path: Path) -> list[Row]:
    """Return the non-blank lines, stripped."""
    lines = enumerate(read_text(path).split("\n"), 1)
    return [(f"line {n} of {path}", line.strip()) for n, line in lines if line.strip()]


def read_json(path: Path) -> Any:
    text = read_text(path)
    with wrap_parse_errors(str(path)):
        return json.loads(text)


def read_records(path: Path) -> list[Row]:
    """Read JSON Lines or one JSON list: POPE publishes both formats."""
    lines = read_lines(path)
    if lines and lines[0][1].startswith("["):
        return [(f"record {n} of {path}", record) for n, record in enumerate(read_json(path), 1)]
    rows = []
    for location, line in lines:
        with wrap_parse_errors(location):
            rows.append((location, json.loads(line)))
    return rows


@contextmanager
def wrap_parse_errors(location: str) -> Iterator[None]:
    """Convert an exception caused by a file's content to an EvalError that names `location`."""
    try:
        yield
    except EvalError:
        raise
    except KeyError as error:
        raise EvalError(f"{location} has no key {error}") from None
    except json.JSONDecodeError as error:
        raise EvalError(f"{location} is not JSON: {error}") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise EvalError(f"cannot parse {location}: {error}") from None


def parse_yes_no_label(label: object) -> str:
    if (normalized := str(label).strip().lower()) not in ("yes", "no"):
        raise ValueError(f"label must be yes or no, got {label!r}")
    return normalized


def resolve_image_path(directory: Path, name: str) -> Path:
    """Return the path of `name`, which must be inside `directory`.

    A question file is untrusted: it must not be able to send other files to the server.
    """
    relative_path = Path(name.strip().replace("\\", "/"))
    if relative_path.is_absolute() or ".." in relative_path.parts:
        raise ValueError(f"image {name!r} is outside --images; use a relative path without '..'")
    return directory / relative_path


def validate_images(image_paths: Iterable[Path]) -> dict[Path, str]:
    """Check that every image exists and decodes. Returns the SHA-256 digest of each."""
    unique_paths = list(dict.fromkeys(image_paths))
    if missing := [str(path) for path in unique_paths if not path.is_file()]:
        listing = ", ".join(missing[:MAX_LISTED_PATHS])
        if len(missing) > MAX_LISTED_PATHS:
            listing += f" and {len(missing) - MAX_LISTED_PATHS} more"
        raise EvalError(f"missing images: {listing}; check --images")
    digests = {}
    for path in unique_paths:
        content = path.read_bytes()
        with wrap_image_decode_errors(path):
            image = Image.open(io.BytesIO(content))
            image.draft(None, (1, 1))
            image.load()
        digests[path] = hashlib.sha256(content).hexdigest()
    return digests


def make_data_url(content: bytes, mime_type: str) -> str:
    return f"data:{mime_type};base64,{base64.b64encode(content).decode()}"


def build_chat_messages(image_paths: Iterable[Path], text: str) -> Any:
    """Return a list of one user message: the image files, not re-encoded, and then `text`."""
    parts: list[Any] = []
    for content in map(Path.read_bytes, image_paths):
        mime_type = Image.open(io.BytesIO(content)).get_format_mimetype() or "image/jpeg"
        parts.append({"type": "image_url", "image_url": {"url": make_data_url(content, mime_type)}})
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
