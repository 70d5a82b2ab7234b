import math
import os
import subprocess
import sys

import pytest
import torch

from agla_vllm.worker import fusion_kernel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
INF = math.inf


def run_kernel(logits, primaries, primary_weight=1.0):
    """Return the fused logits and both flags. A primary is (row, sibling's row, alpha, beta)."""
    logits = torch.as_tensor(logits, dtype=torch.float32).to(DEVICE, copy=True)
    rows = torch.tensor([p[:2] for p in primaries], device=DEVICE)
    weights = torch.tensor(
        [[primary_weight, p[2], math.log(p[3]) if p[3] else -INF] for p in primaries]
    )
    flags = fusion_kernel.fuse_logits(logits, rows, weights.to(DEVICE))
    return logits.cpu(), *flags.T.tolist()


@pytest.mark.parametrize("vocab_size", [32_064, 152_064])
@pytest.mark.parametrize("block_size", ["device default", "gpu"])
def test_a_mixed_batch_equals_the_formula(vocab_size, block_size, monkeypatch):
    if block_size == "gpu":
        monkeypatch.setattr(
            fusion_kernel.triton, "next_power_of_2", lambda _: fusion_kernel.GPU_BLOCK_SIZE
        )
    logits = 3 * torch.randn(9, vocab_size, generator=torch.Generator().manual_seed(0))
    logits[3, -1] = 40  # The last token is the only candidate.
    logits[6, ::2] = -INF
    # Row 2 is a plain request's; rows 0, 5 and 8 are siblings.
    primaries = [(1, 5, 2, 0.5), (3, -1, 2, 0.5), (4, -1, 2, 0.01), (6, 0, 1, 0.1), (7, 8, 0.5, 0)]

    expected = logits.clone()
    for row, sibling, alpha, beta in primaries:
        primary = logits[row]
        fused = primary + alpha * logits[sibling] if sibling >= 0 else primary
        expected[row] = torch.where(
            primary.double().exp() >= beta * primary.double().exp().max(), fused, -INF
        )

    result, needs_sibling, top1_changed = run_kernel(logits, primaries)
    torch.testing.assert_close(result, expected)
    assert needs_sibling == [row == 4 for row in range(9)]
    assert top1_changed == (expected.argmax(1) != logits.argmax(1)).tolist()
    assert any(top1_changed)


@pytest.mark.parametrize(
    ("primary", "sibling", "alpha", "beta", "expected", "needs_sibling"),
    [
        pytest.param([2, 2, 1], None, 2, 1, [2, 2, -INF], True, id="tie unpaired"),
        pytest.param([2, 2, 1], [0, 1, 9], 2, 1, [2, 4, -INF], False, id="tie broken by sibling"),
        pytest.param(
            [0, math.log(0.5), -1], None, 2, 0.5, [0, math.log(0.5), -INF], True, id="at threshold"
        ),
        pytest.param([-INF] * 3, None, 2, 0.5, [-INF] * 3, False, id="all masked unpaired"),
        pytest.param([-INF] * 3, [1, 2, 3], 2, 0, [-INF] * 3, False, id="all masked paired"),
        pytest.param([-INF, -9, -INF], None, 2, 0, [-INF, -9, -INF], False, id="one allowed"),
        pytest.param(
            [1, 1, 0], [-INF, 1, 1], 2, 0.5, [-INF, 3, -INF], False, id="masked by sibling"
        ),
        pytest.param([1, 1, 0], [-INF] * 3, 0, 0.5, [1, 1, -INF], False, id="alpha 0 paired"),
        pytest.param([1, 1, 0], None, 0, 0.5, [1, 1, -INF], False, id="alpha 0 unpaired"),
    ],
)
def test_ties_and_minus_infinity_give_the_expected_logits(
    primary, sibling, alpha, beta, expected, needs_sibling
):
    result, flags, top1_changed = run_kernel(
        [primary, sibling or [0, 0, 0]], [(0, 1 if sibling else -1, alpha, beta)]
    )
    assert torch.equal(result[0], torch.tensor(expected, dtype=torch.float32))
    assert flags == [needs_sibling, False]
    assert not any(top1_changed)  # Every token that ties for the maximum is a top-1 token.


@pytest.mark.parametrize(
    ("weights", "beta", "expected"),
    [
        pytest.param((2, -1), 0.1, [3, -1, -INF, -INF, -INF], id="vcd"),
        pytest.param((0, 1), 0, [1, 3, 7, -INF, -INF], id="view only"),
    ],
)
def test_a_token_masked_by_either_member_stays_masked_for_any_weights(weights, beta, expected):
    logits = [[2, 1, -5, -INF, 2], [1, 3, 7, 9, -INF]]
    result, *_ = run_kernel(logits, [(0, 1, weights[1], beta)], primary_weight=weights[0])
    assert result[0].tolist() == expected


COMPILE_SCRIPT = """
import triton
from triton.backends.compiler import GPUTarget
from agla_vllm.worker.fusion_kernel import GPU_BLOCK_SIZE, GPU_NUM_WARPS, fuse_logits_kernel

types = ["*fp32", "i32", "i32", "*i64", "*fp32", "*u1", "constexpr"]
signature = dict(zip(fuse_logits_kernel.arg_names, types, strict=True))
source = triton.compiler.ASTSource(fuse_logits_kernel, signature, {"BLOCK_SIZE": GPU_BLOCK_SIZE})
for arch in (80, 90):
    kernel = triton.compile(source, GPUTarget("cuda", arch, 32), {"num_warps": GPU_NUM_WARPS})
    assert f".target sm_{arch}" in kernel.asm["ptx"]
    print(arch, kernel.asm["cubin"][1:4].decode())
"""


def test_the_kernel_compiles_for_sm_80_and_sm_90(tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", COMPILE_SCRIPT], env=env, text=True)
    assert output.splitlines() == ["80 ELF", "90 ELF"]
