import os
from types import SimpleNamespace

import pytest
import vllm.platforms

from agla_vllm import cpu

PCI_DEVICE = "sys/bus/pci/devices/0000:01:00.0"


@pytest.mark.parametrize("detected_by", ["vllm", "another plugin"])
def test_register_has_no_effect_when_another_platform_is_detected(monkeypatch, detected_by):
    def detect_platform():
        return "some.Platform"

    builtin_plugins = {"cuda": detect_platform} if detected_by == "vllm" else {}
    external_plugins = (
        [] if builtin_plugins else [SimpleNamespace(module="other", load=lambda: detect_platform)]
    )
    monkeypatch.setattr(vllm.platforms, "builtin_platform_plugins", builtin_plugins)
    monkeypatch.setattr(cpu, "entry_points", lambda group: external_plugins)
    monkeypatch.setattr(os, "environ", {})
    assert cpu.register() is None
    assert os.environ == {}


@pytest.mark.parametrize(
    ("visible_devices", "is_registered"), [(None, False), ("0", False), ("", True), ("-1", True)]
)
def test_unusable_gpu_disables_the_platform_unless_it_is_hidden(
    monkeypatch, visible_devices, is_registered
):
    environment = {} if visible_devices is None else {"CUDA_VISIBLE_DEVICES": visible_devices}
    monkeypatch.setattr(cpu, "_detect_other_platform", lambda: False)
    monkeypatch.setattr(cpu, "has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(os, "environ", environment | {"TRITON_INTERPRET": "1"})
    assert (cpu.register() is not None) == is_registered


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, False),
        ({f"{PCI_DEVICE}/vendor": "0x10de\n", f"{PCI_DEVICE}/class": "0x030200\n"}, True),
        ({f"{PCI_DEVICE}/vendor": "0x10de\n", f"{PCI_DEVICE}/class": "0x040300\n"}, False),
        ({f"{PCI_DEVICE}/vendor": "0x8086\n", f"{PCI_DEVICE}/class": "0x030000\n"}, False),
        ({"dev/nvidia0": ""}, True),
        ({"usr/lib/wsl/lib/libcuda.so.1": ""}, True),
    ],
)
def test_gpu_is_detected_without_a_driver(tmp_path, files, expected):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert cpu.has_nvidia_gpu(tmp_path) == expected
