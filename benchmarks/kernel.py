"""Time the fusion kernel against a PyTorch reference and the device's copy bandwidth."""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

from agla_vllm.cpu.interpreter import interpret_triton

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TARGET_PAIRS, TARGET_BANDWIDTH_FRACTION = 256, 0.8
ALPHA, LOG_BETA = 2.0, math.log(0.5)


def fuse_logits_reference(logits: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Compute `fuse_logits` for pairs in PyTorch. Returns whether each top-1 token changed."""
    primary_logits, sibling_logits = logits[rows[:, 0]], logits[rows[:, 1]]
    max_logits, top1_token_ids = primary_logits.max(1, keepdim=True)
    is_candidate = primary_logits >= max_logits + LOG_BETA
    fused_logits = torch.where(is_candidate, primary_logits + ALPHA * sibling_logits, -torch.inf)
    logits[rows[:, 0]] = fused_logits
    return fused_logits.amax(1) > fused_logits.gather(1, top1_token_ids)[:, 0]


def measure_median_us(
    function: Callable[[], object], reset_input: Callable[[], object], num_repeats: int
) -> float:
    """Return the median time of `function` after one warm-up call. `reset_input` is not timed."""
    times_us = []
    for _ in range(1 + num_repeats):
        reset_input()
        if DEVICE == "cuda":
            start_event, end_event = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            # Flushes the L2 cache, and keeps the device busy while Python launches `function`.
            torch.zeros(1 << 29, device=DEVICE)
            start_event.record()
            function()
            end_event.record()
            end_event.synchronize()
            times_us.append(1e3 * start_event.elapsed_time(end_event))
        else:
            start_time = time.perf_counter()
            function()
            times_us.append(1e6 * (time.perf_counter() - start_time))
    return statistics.median(times_us[1:])


def compare_with_reference(
    num_pairs: int, vocab_size: int, num_repeats: int
) -> tuple[float, float]:
    """Return the kernel's and the reference's time in µs. Raises if their results differ."""
    from agla_vllm.worker.fusion_kernel import fuse_logits  # After Triton's mode is selected.

    logits = 3 * torch.randn(2 * num_pairs, vocab_size, device=DEVICE)
    rows = torch.arange(2 * num_pairs, device=DEVICE).view(num_pairs, 2)
    weights = torch.tensor([[1, ALPHA, LOG_BETA]] * num_pairs, device=DEVICE)
    actual, expected = logits.clone(), logits.clone()
    kernel_us = measure_median_us(
        lambda: fuse_logits(actual, rows, weights), lambda: actual.copy_(logits), num_repeats
    )
    reference_us = measure_median_us(
        lambda: fuse_logits_reference(expected, rows), lambda: expected.copy_(logits), num_repeats
    )
    torch.testing.assert_close(actual, expected)
    return kernel_us, reference_us


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", nargs="+", type=int, default=[1, 8, 64, 256, 512])
    parser.add_argument("--vocabularies", nargs="+", type=int, default=[32_064, 152_064])
    parser.add_argument("--repeats", type=int, default=50 if DEVICE == "cuda" else 1)
    parser.add_argument("--report", type=Path, help="Also write the table to this file.")
    args = parser.parse_args(argv)
    if DEVICE == "cpu":
        interpret_triton()
    print(
        torch.cuda.get_device_name() if DEVICE == "cuda" else "No GPU: the kernel is interpreted."
    )

    # Far larger than any cache. A copy is the kernel's lower bound, because the kernel must read
    # and write each primary's row at least once.
    source, destination = torch.ones(2, 1 << 27, device=DEVICE)
    copy_us = measure_median_us(lambda: destination.copy_(source), lambda: None, args.repeats)
    copy_us_per_element = copy_us / len(source)
    lines = [
        "| Vocabulary | Pairs | Kernel, µs | PyTorch, µs | Fraction of copy bandwidth | Target |",
        "|---" * 6 + "|",
    ]
    for vocab_size in args.vocabularies:
        for num_pairs in args.pairs:
            kernel_us, reference_us = compare_with_reference(num_pairs, vocab_size, args.repeats)
            fraction, target_text = copy_us_per_element * num_pairs * vocab_size / kernel_us, ""
            if DEVICE == "cuda" and num_pairs == TARGET_PAIRS:
                outcome = "met" if fraction >= TARGET_BANDWIDTH_FRACTION else "missed"
                target_text = f"{TARGET_BANDWIDTH_FRACTION:.0%}: {outcome}"
            lines.append(
                f"| {vocab_size} | {num_pairs} | {kernel_us:.1f} | {reference_us:.1f} "
                f"| {fraction:.0%} | {target_text} |"
            )
    print(table := "\n".join(lines))
    if args.report:
        args.report.write_text(f"## Fusion kernel\n\n{table}\n")


if __name__ == "__main__":
    main()
