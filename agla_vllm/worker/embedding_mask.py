"""Zeroes the image-token embeddings that the `feature` view masks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d


class EmbeddingMaskState:
    """The masked prompt positions of each request in a worker, by request index."""

    def __init__(self) -> None:
        self._positions_by_req_index: dict[int, np.ndarray] = {}

    def add_request(self, req_index: int, masked_positions: Sequence[int]) -> None:
        if masked_positions:
            self._positions_by_req_index[req_index] = np.array(masked_positions)
        else:
            self._positions_by_req_index.pop(req_index, None)

    def apply_mask(self, embeddings: torch.Tensor, batch: Any) -> None:
        """Zero the masked rows of a step's input embeddings, without a host sync."""
        if not self._positions_by_req_index:
            return
        rows: list[int] = []
        for i in np.flatnonzero(batch.num_computed_tokens_np < batch.prefill_len_np):
            positions = self._positions_by_req_index.get(batch.idx_mapping_np[i])
            if positions is not None:
                offsets = positions - batch.num_computed_tokens_np[i]
                scheduled = offsets[(offsets >= 0) & (offsets < batch.num_scheduled_tokens[i])]
                rows += (batch.query_start_loc_np[i] + scheduled).tolist()
        if rows:
            index = async_tensor_h2d(rows, dtype=torch.int64, device=embeddings.device)
            embeddings.index_fill_(0, index, 0)
