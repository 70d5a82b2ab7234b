"""Qwen3.5's gated delta rule in torch, one token at a time. vLLM's kernels reject float32.

The state is read from and written to the paged cache, as on a GPU.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, silu, softplus
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first


def patch_gated_delta_net() -> None:
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
    from vllm.v1.worker import mamba_utils

    QwenGatedDeltaNetAttention._forward_core = _forward_core
    mamba_utils._TEMPORAL_TILES = 1  # Each tile of a state copy adds interpreter overhead.


def _forward_core(
    layer: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, **_: Any
) -> None:
    if (metadata_by_layer := get_forward_context().attn_metadata) is None:  # A dummy run.
        return
    metadata, (conv_states, ssm_states) = metadata_by_layer[layer.prefix], layer.kv_cache
    conv_states = conv_states if is_conv_state_dim_first() else conv_states.mT
    query_starts = metadata.non_spec_query_start_loc.tolist()
    for i in range(metadata.num_decodes + metadata.num_prefills):
        rows = slice(query_starts[i], query_starts[i + 1])
        slot = int(metadata.non_spec_state_indices_tensor[i])
        if metadata.has_initial_state is not None and not metadata.has_initial_state[i]:
            conv_states[slot], ssm_states[slot] = 0, 0
        qkv = _apply_causal_conv(layer.conv1d, mixed_qkv[rows], conv_states[slot])
        decays = (-layer.A_log.exp() * softplus(a[rows] + layer.dt_bias)).exp()
        core_attn_out[rows] = _apply_delta_rule(qkv, decays, b[rows].sigmoid(), ssm_states[slot])


def _apply_causal_conv(conv: Any, inputs: Tensor, conv_state: Tensor) -> Tensor:
    """Convolve `inputs`. Updates `conv_state`, the latest inputs as [channel, token], in place."""
    sequence = torch.cat([conv_state, inputs.T], dim=1)
    conv_state.copy_(sequence[:, len(inputs) :])
    return silu(conv1d(sequence, conv.weight, conv.bias, groups=len(sequence))).T


def _apply_delta_rule(qkv: Tensor, decays: Tensor, betas: Tensor, state: Tensor) -> Tensor:
    """Return each token's output. Updates `state` [num_heads, value_dim, key_dim] in place."""
    num_heads, value_dim, key_dim = state.shape
    value_size = num_heads * value_dim
    values = qkv[:, -value_size:].unflatten(1, (num_heads, value_dim)).to(state.dtype)
    qk = qkv[:, :-value_size].unflatten(1, (2, -1, key_dim)).to(state.dtype)
    qk = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    queries, keys = qk.repeat_interleave(num_heads // qk.shape[2], dim=2).unbind(1)
    outputs = []
    for query, key, value, decay, beta in zip(queries, keys, values, decays, betas, strict=True):
        state *= decay[:, None, None]
        delta = value - torch.einsum("hvk,hk->hv", state, key)
        state += torch.einsum("hv,hk->hvk", beta[:, None] * delta, key)
        outputs.append(torch.einsum("hvk,hk->hv", state, query))
    return torch.stack(outputs) * key_dim**-0.5
