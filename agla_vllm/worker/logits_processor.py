"""Maps a batch's rows to the fusion kernel, and corrects the sampler's output afterwards."""

import math

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.buffer_utils import UvaBufferPool
from vllm.v1.worker.gpu.sample.logits_processor.interface import (
    LogitsContext,
    LogitsProcessor,
    LogitsProcRequestState,
)
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from agla_vllm.protocol import NO_PAIR_ID, TOP1_CHANGED_SENTINEL, AglaMetadata, Role, get_metadata
from agla_vllm.worker.fusion_kernel import fuse_logits


class FusionLogitsProcessor(LogitsProcessor):
    """Runs after grammar, bias and penalties, and before temperature and top-k/p.

    Per-request state is on the host. Each step's rows reach the device through vLLM's pools of
    UVA buffers, so a step has no host sync.
    """

    def __init__(self, vllm_config: VllmConfig, req_states: LogitsProcRequestState) -> None:
        max_num_reqs = req_states.max_num_reqs
        self._roles = np.full(max_num_reqs, Role.PLAIN, np.int8)
        self._pair_ids = np.full(max_num_reqs, NO_PAIR_ID, np.int64)
        self._weights = np.zeros((max_num_reqs, 3), np.float32)
        self._rows_buffers = UvaBufferPool((max_num_reqs, 2), torch.int64)
        self._weights_buffers = UvaBufferPool((max_num_reqs, 3), torch.float32)
        self._source_rows_buffers = UvaBufferPool(max_num_reqs, torch.int64)
        # Set by `apply`, and consumed by `postprocess_sampler_output` in the same step.
        self._needs_sibling_mask: torch.Tensor | None = None
        self._top1_changed_mask: torch.Tensor | None = None
        self._token_source_rows: torch.Tensor | None = None

        # vLLM's warm-up has no AGLA request, so the kernel would compile during a client's.
        logits = torch.zeros(
            1, req_states.vocab_size, dtype=torch.float32, device=req_states.device
        )
        self._launch_kernel(logits, np.array([[0, -1]]), self._weights[:1])

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        metadata = get_metadata(sampling_params) or AglaMetadata(Role.PLAIN)
        self._roles[req_idx] = metadata.role
        self._pair_ids[req_idx] = metadata.pair_id
        log_beta = math.log(metadata.beta) if metadata.beta else -math.inf
        self._weights[req_idx] = *metadata.weights, log_beta
        return metadata.role == Role.PRIMARY

    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        req_indices = ctx.idx_mapping_np
        roles, pair_ids = self._roles[req_indices], self._pair_ids[req_indices]
        primary_rows = np.flatnonzero(roles == Role.PRIMARY)
        if not len(primary_rows):
            return logits
        sibling_rows = np.flatnonzero(roles == Role.SIBLING)
        _, primary_indices, sibling_indices = np.intersect1d(
            pair_ids[primary_rows], pair_ids[sibling_rows], return_indices=True
        )

        rows = np.stack([primary_rows, np.full_like(primary_rows, -1)], axis=1)
        rows[primary_indices, 1] = sibling_rows[sibling_indices]
        flags = self._launch_kernel(logits, rows, self._weights[req_indices[primary_rows]])
        needs_sibling_mask, top1_changed_mask = flags.unbind(1)

        if len(primary_indices) < len(primary_rows):
            self._needs_sibling_mask = needs_sibling_mask
        if len(primary_indices):
            source_rows = np.arange(len(req_indices))
            source_rows[sibling_rows[sibling_indices]] = primary_rows[primary_indices]
            self._token_source_rows = self._source_rows_buffers.copy_to_uva(source_rows)
            self._top1_changed_mask = top1_changed_mask
        return logits

    def postprocess_sampler_output(self, output: SamplerOutput) -> None:
        """Give each sibling its primary's token, and withhold each token that needs a sibling."""
        if self._token_source_rows is not None:
            output.sampled_token_ids = output.sampled_token_ids[self._token_source_rows]
        if self._needs_sibling_mask is not None:
            output.num_sampled.masked_fill_(self._needs_sibling_mask, 0)
        if self._top1_changed_mask is not None:
            sentinels = TOP1_CHANGED_SENTINEL * self._top1_changed_mask.int()
            if output.num_nans is not None:
                sentinels = torch.where(output.num_nans > 0, output.num_nans, sentinels)
            output.num_nans = sentinels
        self._needs_sibling_mask = self._top1_changed_mask = self._token_source_rows = None

    def _launch_kernel(
        self, logits: torch.Tensor, rows: np.ndarray, weights: np.ndarray
    ) -> torch.Tensor:
        return fuse_logits(
            logits, self._rows_buffers.copy_to_uva(rows), self._weights_buffers.copy_to_uva(weights)
        )
