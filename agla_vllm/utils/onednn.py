"""Frozen linear layers on oneDNN, which is up to three times as fast as MKL on AMD's cores."""

import os
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

IS_AVAILABLE = torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()

# By default, oneDNN and torch each cache kernels for 1,024 shapes, at up to 0.8 MiB each, and every
# batch size is a new shape. Both read these variables at their first matrix multiplication.
for _variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, "96")


def use_onednn(model: nn.Module) -> None:
    """Run a CPU model's linear layers on oneDNN. Each packs a copy of its weight on first use."""
    for module in model.modules():
        if IS_AVAILABLE and type(module) is nn.Linear:
            module.__class__ = _PackedLinear


def batched_linear(inputs: Tensor, weights: Tensor) -> Tensor:
    """Multiply inputs[i] [heads, tokens, in] by the frozen weights[i] [out, in], on any device."""
    if not (IS_AVAILABLE and inputs.is_cpu):
        return torch.einsum("bhti,boi->bhto", inputs, weights)
    pairs = zip(inputs, weights, strict=True)
    return torch.stack(
        [_LinearFunction.apply(input, weight, None, weight.t) for input, weight in pairs]
    )


class _PackedLinear(nn.Linear):
    @cached_property
    def packed_weight(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self.weight)

    @cached_property
    def packed_transposed_weight(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self.weight.T.contiguous())

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        return _LinearFunction.apply(
            input, self.packed_weight, self.bias, lambda: self.packed_transposed_weight
        )


class _LinearFunction(torch.autograd.Function):
    """A linear layer that is differentiable with respect to its input only."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        get_transposed_weight: Callable[[], Tensor],
    ) -> Tensor:
        ctx.get_transposed_weight = get_transposed_weight
        return linear(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        return linear(gradients[0], ctx.get_transposed_weight(), None), None, None, None


def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `torch.nn.functional.linear` with oneDNN."""
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
