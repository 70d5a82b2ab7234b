"""Runs vLLM's CUDA wheel, with its GPU model runner, on a machine that has no GPU."""

import os
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path

from agla_vllm.utils.logging import logger

NVIDIA_PCI_VENDOR = "0x10de"
DISPLAY_PCI_CLASS = "0x03"  # Prefix of the VGA and 3D controller classes.
# Evidence of a GPU where the PCI bus is not visible: in a sandbox, and under WSL.
NVIDIA_DEVICE_FILES = ("dev/nvidia[0-9]*", "usr/lib/wsl/lib/libcuda.so*")


def register() -> str | None:
    """Return the CPU platform's class name, or None if it does not apply. Called by vLLM."""
    if _detect_other_platform():
        return None
    if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and has_nvidia_gpu():
        logger.warning(
            "This machine has an NVIDIA GPU that vLLM cannot use. Check the driver with "
            'nvidia-smi, or set CUDA_VISIBLE_DEVICES="" to run on the CPU.'
        )
        return None
    from agla_vllm.cpu.interpreter import interpret_triton

    interpret_triton()
    # If this is set but empty, vLLM keeps Triton enabled although there is no driver.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Otherwise vLLM limits torch to one thread, which suits only a GPU worker.
    os.environ.setdefault("OMP_NUM_THREADS", str(_count_usable_cores()))
    # At its default of 300,000, OpenMP spins for so long that one busy core stalls the engine.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # A single node needs no external address, which vLLM would open a socket to discover.
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    return "agla_vllm.cpu.platform.InterpretedCpuPlatform"


def _detect_other_platform() -> bool:
    from vllm.platforms import builtin_platform_plugins

    for detect_platform in builtin_platform_plugins.values():
        with suppress(Exception):  # As in vLLM, a detector that raises has found no device.
            if detect_platform():
                return True
    for plugin in entry_points(group="vllm.platform_plugins"):
        with suppress(Exception):
            if plugin.module != __name__ and plugin.load()():
                return True
    return False


def has_nvidia_gpu(root: Path = Path("/")) -> bool:
    """Return whether an NVIDIA GPU is present, with or without a working driver."""
    return any(
        vendor_file.read_text().startswith(NVIDIA_PCI_VENDOR)
        and vendor_file.with_name("class").read_text().startswith(DISPLAY_PCI_CLASS)
        for vendor_file in root.glob("sys/bus/pci/devices/*/vendor")
    ) or any(any(root.glob(pattern)) for pattern in NVIDIA_DEVICE_FILES)


def _count_usable_cores() -> int:
    import torch

    return min(torch.get_num_threads(), len(os.sched_getaffinity(0)))
