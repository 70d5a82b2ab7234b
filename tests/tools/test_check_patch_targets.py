import json
import subprocess
import sys
from pathlib import Path

import pytest

from tools import check_patch_targets
from tools.check_patch_targets import (
    RECORD_PATH,
    compute_source_digest,
    iter_findings,
    list_plugin_modules,
)

REPOSITORY_ROOT = Path(__file__).parents[2]
RECORDED_TARGETS = list(json.loads(RECORD_PATH.read_text())["targets"])


@pytest.mark.ci
def test_the_record_names_every_patch_target():
    """If this fails, run `make seams ARGS=--record`."""
    # In a subprocess, because discovery installs every patch.
    code = "from tools.check_patch_targets import discover_targets; print(*discover_targets())"
    lines = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert lines[-1].split() == RECORDED_TARGETS


def test_every_module_of_the_plugin_is_scanned():
    expected = {
        ".".join(path.relative_to(REPOSITORY_ROOT).with_suffix("").parts)
        for directory in ("agla_vllm", "patches")
        for path in (REPOSITORY_ROOT / directory).rglob("[!_]*.py")
    }
    scanned = {name.replace("agla_vllm.patches", "patches") for name in list_plugin_modules()}
    assert expected - scanned == set()


def test_changed_and_missing_targets_are_reported(monkeypatch):
    monkeypatch.setattr(check_patch_targets, "list_plugin_modules", list)
    unchanged, changed = RECORDED_TARGETS[:2]
    record = {unchanged: compute_source_digest(unchanged), changed: "0", "vllm:LLM.renamed": "0"}
    findings = [line.split() for line in iter_findings(record)]
    assert findings == [["changed", changed], ["missing", "vllm:LLM.renamed"]]
