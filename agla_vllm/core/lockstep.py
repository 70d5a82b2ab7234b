"""Decides when the members of a pair may run, so that both sample in the same step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from vllm.v1.request import Request, RequestStatus

RUNNING = RequestStatus.RUNNING


@dataclass(eq=False, slots=True)
class RequestPair:
    primary: Request
    sibling: Request
    is_ready: bool = False  # Both members may compute their last token in this step.

    @property
    def members(self) -> tuple[Request, Request]:
        return self.primary, self.sibling

    @property
    def is_half_admitted(self) -> bool:
        return self.primary.status == RUNNING and self.sibling.status != RUNNING


class LockstepManager:
    """Tracks the pairs. Each member holds back its last token until both can compute it.

    If vLLM schedules or preempts only one member all the same, the pair is *split*, and the
    scheduler rewinds both members to their last delivered token.
    """

    def __init__(self) -> None:
        self.pair_by_primary: dict[Request, RequestPair] = {}
        self.pair_by_request: dict[Request, RequestPair] = {}  # By either member.
        # Once a pair has sampled, vLLM treats its members alike, so it needs no check per step.
        self.unsynchronized_pairs: dict[RequestPair, None] = {}
        self._admitting_pair: RequestPair | None = None
        self._newly_ready_pairs: list[RequestPair] = []
        self._split_pairs: dict[RequestPair, None] = {}

    def add_pair(self, pair: RequestPair) -> None:
        """Track a pair. Its members need equal max_tokens, so that they stop in the same step."""
        self.pair_by_primary[pair.primary] = pair
        self.pair_by_request[pair.primary] = self.pair_by_request[pair.sibling] = pair
        self.unsynchronized_pairs[pair] = None

    def remove_pair(self, pair: RequestPair) -> None:
        del self.pair_by_primary[pair.primary]
        del self.pair_by_request[pair.primary], self.pair_by_request[pair.sibling]
        self.unsynchronized_pairs.pop(pair, None)
        if self._admitting_pair is pair:
            self._admitting_pair = None

    def begin_step(self, can_sample: Callable[[RequestPair], bool]) -> None:
        """Mark the pairs that may compute their last token in this step."""
        self._split_pairs.clear()  # Between steps, vLLM preempts every request or none.
        for pair in self.unsynchronized_pairs:
            pair.is_ready = can_sample(pair)
        self._newly_ready_pairs = [pair for pair in self.unsynchronized_pairs if pair.is_ready]

    def end_step(self, scheduled: Mapping[str, int], num_running: int) -> list[RequestPair]:
        """Return the pairs that this step has split. `scheduled` is keyed by request id."""
        if len(scheduled) < num_running:
            for pair in self.pair_by_primary.values():
                primary_id, sibling_id = pair.primary.request_id, pair.sibling.request_id
                if pair.is_ready and (primary_id in scheduled) != (sibling_id in scheduled):
                    self._split_pairs[pair] = None
        for pair in self._newly_ready_pairs:
            if pair.primary.request_id in scheduled and pair not in self._split_pairs:
                del self.unsynchronized_pairs[pair]
        return list(self._split_pairs)

    def record_preemption(self, pair: RequestPair) -> None:
        self._split_pairs[pair] = self.unsynchronized_pairs[pair] = None

    def try_admit(self, request: Request, pair: RequestPair) -> bool:
        """Return whether a waiting member may be admitted.

        Pairs are admitted one at a time, primary first. Otherwise incomplete pairs could occupy
        every running slot.
        """
        if request is pair.sibling:
            return pair.primary.status == RUNNING
        if self._admitting_pair and _blocks_admission(self._admitting_pair):
            return False
        self._admitting_pair = pair
        return True

    def get_blocking_sibling(self) -> Request | None:
        """Return the waiting sibling whose primary is running, for which all other pairs wait."""
        pair = self._admitting_pair
        return pair.sibling if pair and pair.is_half_admitted else None


def get_last_position(request: Request) -> int:
    """Return the position of the token from which `request` samples next."""
    return request.num_tokens + request.num_output_placeholders - 1


def _blocks_admission(pair: RequestPair) -> bool:
    if pair.is_half_admitted:
        return True
    # Two pairs whose last tokens are image placeholders would evict each other's encoder outputs.
    return pair.primary.status == RUNNING and any(map(_ends_with_placeholder, pair.members))


def _ends_with_placeholder(request: Request) -> bool:
    if not request.mm_features:
        return False
    placeholder = request.mm_features[-1].mm_position
    return placeholder.offset + placeholder.length > get_last_position(request)
