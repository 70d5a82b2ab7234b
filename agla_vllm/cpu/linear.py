"""Runs the model's linear layers on oneDNN, like the matchers'."""

from torch import Tensor, float32, nn
from torch.nn.functional import linear
from vllm.model_executor.layers import utils

from agla_vllm.utils import onednn


def _compute_gemm(
    layer: nn.Module, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    # No packed copy is kept, since weights can be updated while a server runs.
    if x.dtype == float32 and x.numel():
        return onednn.linear(x, weight, bias)
    return linear(x, weight, bias)


def patch_unquantized_gemm() -> None:
    if onednn.IS_AVAILABLE:
        utils.default_unquantized_gemm = _compute_gemm
