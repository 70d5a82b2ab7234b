"""One Triton kernel that applies the plausibility mask and fuses a pair's logits."""

import torch
import triton
import triton.language as tl

GPU_BLOCK_SIZE = 8192
GPU_NUM_WARPS = 16


@triton.jit
def fuse_logits_kernel(  # type: ignore[no-untyped-def]  # Triton reads annotations as its types.
    logits_ptr, row_stride, vocab_size, rows_ptr, weights_ptr, flags_ptr, BLOCK_SIZE: tl.constexpr
):
    primary_index = tl.program_id(0)
    primary_row = tl.load(rows_ptr + 2 * primary_index)
    sibling_row = tl.load(rows_ptr + 2 * primary_index + 1)
    primary_weight = tl.load(weights_ptr + 3 * primary_index)
    sibling_weight = tl.load(weights_ptr + 3 * primary_index + 1)
    log_beta = tl.load(weights_ptr + 3 * primary_index + 2)
    primary_ptr = logits_ptr + primary_row * row_stride
    sibling_ptr = logits_ptr + sibling_row * row_stride
    # A sibling with weight 0 has no effect, so it is neither read nor requested.
    sibling_size = tl.where(sibling_weight == 0, 0, tl.where(sibling_row < 0, 0, vocab_size))
    lanes = tl.arange(0, BLOCK_SIZE)

    lane_max = tl.full((BLOCK_SIZE,), float("-inf"), tl.float32)
    for start in range(0, vocab_size, BLOCK_SIZE):
        tokens = start + lanes
        primary_logits = tl.load(primary_ptr + tokens, tokens < vocab_size, float("-inf"))
        lane_max = tl.maximum(lane_max, primary_logits)
    max_logit = tl.max(lane_max)
    threshold = max_logit + log_beta

    num_candidates = tl.zeros((BLOCK_SIZE,), tl.int32)
    top1_fused_logit = tl.full((BLOCK_SIZE,), float("-inf"), tl.float32)
    max_fused_logit = tl.full((BLOCK_SIZE,), float("-inf"), tl.float32)
    for start in range(0, vocab_size, BLOCK_SIZE):
        tokens = start + lanes
        primary_logits = tl.load(primary_ptr + tokens, tokens < vocab_size, float("-inf"))
        # A masked token stays masked, even where the threshold is -inf.
        is_candidate = (primary_logits >= threshold) & (primary_logits > float("-inf"))
        # There are few candidates, so most of the sibling's row is never read.
        sibling_load_mask = is_candidate & (tokens < sibling_size)
        sibling_logits = tl.load(sibling_ptr + tokens, sibling_load_mask, 0.0)
        # -inf stays out of the sum, where a weight of 0 or less would turn it into NaN or +inf.
        is_valid = is_candidate & (sibling_logits > float("-inf"))
        fused = primary_weight * tl.where(is_valid, primary_logits, 0.0)
        fused = tl.where(is_valid, fused + sibling_weight * sibling_logits, float("-inf"))
        tl.store(primary_ptr + tokens, fused, tokens < vocab_size)
        num_candidates += is_candidate.to(tl.int32)
        fused_if_top1 = tl.where(primary_logits == max_logit, fused, float("-inf"))
        top1_fused_logit = tl.maximum(top1_fused_logit, fused_if_top1)
        max_fused_logit = tl.maximum(max_fused_logit, fused)

    needs_sibling = (tl.sum(num_candidates) > 1) & (sibling_row < 0) & (sibling_weight != 0)
    tl.store(flags_ptr + 2 * primary_row, needs_sibling)
    tl.store(flags_ptr + 2 * primary_row + 1, tl.max(max_fused_logit) > tl.max(top1_fused_logit))


def fuse_logits(logits: torch.Tensor, rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Mask and fuse the primaries' rows of `logits` in place. Other rows are unchanged.

    Args:
        logits: float32 [batch_size, vocab_size], with contiguous rows.
        rows: int64 [num_primaries, 2]: a primary's row, and its sibling's row or -1.
        weights: float32 [num_primaries, 3]: a primary's weight, its sibling's, and log(beta).

    Returns:
        bool [batch_size, 2]: whether a row needs a sibling that it lacks, and whether its sibling
        changed its top-1 token.
    """
    batch_size, vocab_size = logits.shape
    flags = torch.zeros(batch_size, 2, dtype=torch.bool, device=logits.device)
    # Triton's interpreter costs time per operation, not per element, so it gets whole rows.
    block_size = triton.next_power_of_2(vocab_size) if logits.is_cpu else GPU_BLOCK_SIZE
    fuse_logits_kernel[(len(rows),)](
        logits,
        logits.stride(0),
        vocab_size,
        rows,
        weights,
        flags,
        block_size,
        num_warps=GPU_NUM_WARPS,
    )
    return flags
