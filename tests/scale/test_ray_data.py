import json
import subprocess
import sys
from pathlib import Path

import pytest

from agla_vllm import make_view
from benchmarks.tiny_models import VOCABULARY, make_damaged_pngs, make_test_image
from tests.support.engines import SMALL_ENGINE_ARGS
from tests.support.oracle import Oracle
from tests.support.server import get_user_environment

EXAMPLE_PATH = Path(__file__).parents[2] / "examples/ray_data.py"


@pytest.mark.slow
def test_the_example_writes_an_answer_or_an_error_per_image(
    ray_address, tiny_llava, tiny_siglip, tmp_path
):
    (image_directory := tmp_path / "images").mkdir()
    damaged_files = make_damaged_pngs() | {"empty.jpg": b""}
    oracle, expected, num_changed = Oracle(tiny_llava), dict.fromkeys(damaged_files, ""), 0
    for seed, name in enumerate(["a.png", "b c.png", "D.PNG"]):
        make_test_image(seed).save(image_directory / name)
        view = make_view(make_test_image(seed), "w4", tiny_siglip)
        result = oracle.decode_greedy("<image> w4 w0", [make_test_image(seed)], [view], 12)
        num_changed += result.num_changed_tokens
        expected[name] = " ".join(VOCABULARY[token] for token in result.tokens)
    assert num_changed
    for name, content in damaged_files.items():
        (image_directory / name).write_bytes(content)
    (image_directory / "notes.txt").write_text("not an image")

    command = [
        sys.executable,
        EXAMPLE_PATH,
        tiny_llava,
        image_directory,
        tmp_path / "out",
        "--address",
        ray_address,
    ]
    command += ["--question=w4", "--max-tokens=12", "--matcher", tiny_siglip]
    subprocess.run(
        [*command, "--engine", json.dumps(SMALL_ENGINE_ARGS)],
        env=get_user_environment(),
        check=True,
    )

    lines = (
        line for path in (tmp_path / "out").iterdir() for line in path.read_text().splitlines()
    )
    rows = {Path(row["path"]).name: row for row in map(json.loads, lines)}
    assert {name: row["answer"].strip() for name, row in rows.items()} == expected
    assert {name for name, row in rows.items() if row["error"]} == set(damaged_files)
