"""Captures the pixels of a primary's images, including those that are sent as a `uuid` alone."""

import copy
import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from vllm.multimodal.hasher import MultiModalHasher
from vllm.multimodal.media import MediaWithBytes
from vllm.multimodal.parse import (
    AudioProcessorItems,
    ImageProcessorItems,
    VideoProcessorItems,
    parse_mm_uuids,
)
from vllm.renderers import BaseRenderer
from vllm.utils.mem_constants import MiB_bytes

from agla_vllm.matching.images import ImageLike
from agla_vllm.multimodal.inputs import Video, VisualInputs, get_media_nbytes
from agla_vllm.multimodal.prompt import make_cache_key
from agla_vllm.protocol import VISUAL_MODALITIES

MEDIA_CACHE_BYTES = 512 * MiB_bytes
MAX_CACHED_UUIDS = 1 << 16
ENTRY_OVERHEAD_BYTES = 1024


@dataclass(frozen=True)
class SaltedUuids:
    """Replaces a prompt's `multi_modal_uuids`, to mark it for `capture_media` and pass its salt."""

    uuids: Mapping[str, Any] | None
    cache_salt: str | None


@dataclass(frozen=True)
class _CacheEntry:
    media: ImageLike | Video
    digest: str

    @property
    def nbytes(self) -> int:
        return ENTRY_OVERHEAD_BYTES + get_media_nbytes(self.media)


class MediaCache:
    """Maps each client `uuid` to pixels, so that a primary and its views show the same image."""

    def __init__(self, renderer: BaseRenderer) -> None:
        self._parser = renderer.get_mm_processor().info.data_parser
        self._hash_algorithm = renderer.model_config.multimodal_config.mm_hasher_algorithm
        # The engine's caches also hold the uuids of other API servers, and of requests that bypass
        # AGLA, whose pixels this object has not seen. The suffix is a secret of this process.
        self._uuid_suffix = f"@{make_cache_key('uuid')}"
        # vLLM serves every client the first image that it saw under a uuid, whatever their salt.
        # A uuid can have any length, so the keys are hashes, which Python seeds at random.
        self._first_digest_by_uuid: LRUCache[int, str] = LRUCache(MAX_CACHED_UUIDS)
        self._digest_by_salted_uuid: LRUCache[int, str | None] = LRUCache(MAX_CACHED_UUIDS)
        self._entries: LRUCache[int, _CacheEntry] = LRUCache(MEDIA_CACHE_BYTES, lambda e: e.nbytes)
        self._lock = threading.Lock()

    def capture_media(
        self, mm_data: Mapping[str, Any], salted_uuids: SaltedUuids
    ) -> tuple[VisualInputs | None, Any, Any]:
        """Copy a prompt's images and videos. Called during rendering, off the event loop.

        Returns:
            The visual inputs (None for embeddings), and the `mm_data` and `mm_uuids` to render.
            A uuid that vLLM has cached as another image is replaced by the pixels.
        """
        mm_uuids: Any = salted_uuids.uuids
        visual_data = {k: mm_data[k] for k in VISUAL_MODALITIES if k in mm_data}
        parsed = self._parser.parse_mm_data(visual_data)
        raw_types = ImageProcessorItems | VideoProcessorItems
        if not all(isinstance(items, raw_types) for items in parsed.values()):
            return None, mm_data, mm_uuids

        captured, uuids_by_modality = {}, parse_mm_uuids(mm_uuids)
        for modality, parsed_items in parsed.items():
            items = list(_get_videos(parsed_items) if modality == "video" else parsed_items.data)
            if not items:
                continue
            captured[modality] = copies = list(map(_copy_media, items))
            uuids = list(uuids_by_modality.get(modality) or ())
            if len(uuids) != len(items):  # There are none, or vLLM rejects the prompt.
                continue
            for index, uuid in enumerate(uuids):
                if uuid is None:
                    continue
                copies[index], has_conflict = self._resolve_uuid(
                    items[index], copies[index], uuid, (salted_uuids.cache_salt, modality)
                )
                uuids[index] = None if has_conflict else f"{uuid}{self._uuid_suffix}"
                if has_conflict and items[index] is None:
                    items[index] = copies[index]
            mm_data, mm_uuids = {**mm_data, modality: items}, {**mm_uuids, modality: uuids}
        if audio_uuids := uuids_by_modality.get("audio"):
            audio_uuids = self._resolve_audio_uuids(mm_data.get("audio"), audio_uuids)
            mm_uuids = {**mm_uuids, "audio": audio_uuids}
        return VisualInputs(captured), mm_data, mm_uuids

    def _resolve_audio_uuids(self, audio: Any, uuids: Sequence[str | None]) -> Sequence[str | None]:
        """Drop each uuid that vLLM has cached as other audio: a sibling gets the audio as sent."""
        items = self._parser.parse_mm_data({"audio": audio}).get("audio")
        if not isinstance(items, AudioProcessorItems) or len(items) != len(uuids):
            return uuids
        resolved = [uuid and f"{uuid}{self._uuid_suffix}" for uuid in uuids]
        for index, (item, uuid) in enumerate(zip(items.data, uuids, strict=True)):
            if item is not None and uuid is not None:
                digest = MultiModalHasher.hash_kwargs(self._hash_algorithm, audio=item)
                with self._lock:
                    if self._first_digest_by_uuid.setdefault(hash(uuid), digest) != digest:
                        resolved[index] = None
        return resolved

    def _resolve_uuid(
        self, item: Any, item_copy: Any, uuid: str, scope: Hashable
    ) -> tuple[Any, bool]:
        """Return the media that `uuid` names in `scope`, and whether vLLM has cached others."""
        key, digest = hash((scope, uuid)), None
        if item is not None:
            digest = MultiModalHasher.hash_kwargs(self._hash_algorithm, image=item)
        with self._lock:
            if digest is not None:
                self._first_digest_by_uuid.setdefault(hash(uuid), digest)
                self._put_entry(key, _CacheEntry(item_copy, digest))
            elif entry := self._entries.get(key):
                item_copy, digest = entry.media, entry.digest
            first_digest = self._first_digest_by_uuid.get(hash(uuid))
        return item_copy, digest is not None and digest != first_digest

    def _put_entry(self, key: int, entry: _CacheEntry) -> None:
        self._entries.pop(key, None)
        if self._digest_by_salted_uuid.setdefault(key, entry.digest) != entry.digest:
            self._digest_by_salted_uuid[key] = None  # The uuid has named two images.
        elif entry.nbytes <= MEDIA_CACHE_BYTES:
            self._entries[key] = entry


def _get_videos(items: VideoProcessorItems) -> list[Video | None]:
    # vLLM keeps a video's metadata with its frames only for the models that read it.
    all_frames = (item[0] if isinstance(item, tuple) else item for item in items.data)
    return [
        None if frames is None else Video(frames, metadata)
        for frames, metadata in zip_longest(all_frames, items.metadata or ())
    ]


def _copy_media(item: Any) -> Any:
    """Copy a buffer that the caller may reuse. vLLM's parser has already copied a PIL image."""
    if isinstance(item, MediaWithBytes):
        return item.media
    if isinstance(item, Video):
        return Video(_copy_media(item.frames), copy.deepcopy(item.metadata))
    if isinstance(item, list):  # Video frames, to which vLLM applies no EXIF rotation.
        return np.stack(list(map(np.asarray, item)))
    if isinstance(item, np.ndarray):
        return item.copy()
    return item.clone() if isinstance(item, torch.Tensor) else item
