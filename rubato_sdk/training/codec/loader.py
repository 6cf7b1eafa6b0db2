"""Streams shuffled batches of crops, each determined by the seed and its index alone."""

from __future__ import annotations

import logging
import math
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import lru_cache
from itertools import batched
from typing import NamedTuple

import numpy as np

from rubato_sdk.arithmetic import ceil_div, round_up
from rubato_sdk.arrays import IntArray
from rubato_sdk.errors import InputError, require_extra
from rubato_sdk.sources.clip import Clip
from rubato_sdk.sources.loader import ClipOpener
from rubato_sdk.spec import CodecSpec
from rubato_sdk.training.codec.clip_index import ClipIndex
from rubato_sdk.training.codec.crops import Crop, collate_crops, read_crops
from rubato_sdk.training.codec.recipe import CodecRecipe
from rubato_sdk.training.distributed import DistributedContext
from rubato_sdk.training.task import Batch

with require_extra("train"):
    import psutil

_logger = logging.getLogger(__name__)
_BLOCK_CLIPS = 8  # consecutive clips, which an archive or a Parquet file reads in one pass
_PROBE_CLIPS = 256
_VALIDATION_SECONDS = 6
_EPOCH_SEED, _CROP_SEED, _BUFFER_SEED = range(3)


class _Request(NamedTuple):
    clip: Clip
    positions: list[float]


class CropLoader(ExitStack):
    """Loads one rank's batches with `worker_count` threads. Use it as a context manager.

    Each epoch is a permutation of blocks of consecutive clips. The epochs are concatenated and cut
    into shuffle buffers, which the ranks take in turn. Memory holds the crops of two buffers: the
    current one, and the one that is being read.

    Raises `InputError` if the buffers of this machine's ranks would exceed half of its memory.
    """

    def __init__(
        self,
        index: ClipIndex,
        spec: CodecSpec,
        recipe: CodecRecipe,
        context: DistributedContext,
        worker_count: int = 1,
    ) -> None:
        super().__init__()
        self.index = index
        self.unreadable_ids: set[str] = set()
        self._spec = spec
        self._seed = recipe.seed
        self._data = data = recipe.data
        self._world_size = context.world_size
        clip_count = min(data.buffer_clips, len(index.training_indices))
        self._buffer_clip_count = int(round_up(clip_count, data.batch_size))
        self._buffer_batch_count = self._buffer_clip_count * data.crops_per_clip // data.batch_size
        crop_bytes = 4 * data.crop_frames * (spec.input_hop + spec.output_hop)
        buffer_bytes = self._buffer_clip_count * data.crops_per_clip * crop_bytes
        if 2 * buffer_bytes * context.local_world_size > psutil.virtual_memory().total / 2:
            raise InputError(
                f"each rank's two shuffle buffers need {2 * buffer_bytes / 1e9:.1f} GB, over half "
                "of the memory: lower data.buffer_clips, data.batch_size or data.crops_per_clip"
            )
        self._buffers: dict[int, list[Future[list[Crop]]]] = {}
        self._get_epoch_order = lru_cache(maxsize=1)(self._shuffle_epoch)
        self._executor = ThreadPoolExecutor(worker_count, "rubato-crops")
        self.callback(self._executor.shutdown, cancel_futures=True)

    def load_batch(self, batch_index: int) -> Batch:
        """Return `collate_crops` of a batch. Other clips' crops replace an unreadable clip's.

        Raises `InputError` if no clip of the batch's shuffle buffer is readable.
        """
        step_index, rank = divmod(batch_index, self._world_size)
        round_index, batch_offset = divmod(step_index, self._buffer_batch_count)
        buffer_index = round_index * self._world_size + rank
        self._buffers = {
            index: self._buffers.get(index) or self._request_buffer(index)
            for index in (buffer_index, buffer_index + self._world_size)
        }
        crops = [crop for block in self._buffers[buffer_index] for crop in block.result()]
        if not crops:
            raise InputError(
                f"none of {self._buffer_clip_count} training clips is readable, such as "
                f"{min(self.unreadable_ids)!r}"
            )
        rng = np.random.default_rng([self._seed, _BUFFER_SEED, buffer_index])
        batch_size = self._data.batch_size
        offsets = batch_offset * batch_size + np.arange(batch_size)
        indices = rng.permutation(len(crops)).take(offsets, mode="wrap")
        return collate_crops([crops[index] for index in indices])

    def load_held_out_crops(self) -> list[Crop]:
        """Return the middle 6 s of each readable held-out clip."""
        clips = self.index.read_clips(self.index.held_out_indices)
        requests = tuple(_Request(clip, [0.5]) for clip in clips)
        return self._read_block(requests, _VALIDATION_SECONDS * self._spec.grid)

    def find_max_bandwidth(self) -> float:
        """Return the greatest bandwidth in Hz of up to 256 evenly spaced training clips."""
        indices = self.index.training_indices
        max_bandwidth_hz = 0.0
        for clip in self.index.read_clips(indices[:: ceil_div(len(indices), _PROBE_CLIPS)]):
            for crop in self._read_block((_Request(clip, [0.5]),), self._data.crop_frames):
                max_bandwidth_hz = max(max_bandwidth_hz, crop.bandwidth_hz)
            if max_bandwidth_hz == math.inf:
                break
        return max_bandwidth_hz

    def _request_buffer(self, buffer_index: int) -> list[Future[list[Crop]]]:
        data = self._data
        start = buffer_index * self._buffer_clip_count
        requests = []
        for position in range(start, start + self._buffer_clip_count):
            epoch, offset = divmod(position, len(self.index.training_indices))
            clip_index = self._get_epoch_order(epoch)[offset]
            variant = epoch % data.crop_variants if data.crop_variants else epoch
            rng = np.random.default_rng([self._seed, _CROP_SEED, variant, clip_index])
            (clip,) = self.index.read_clips([clip_index])
            requests.append(_Request(clip, rng.random(data.crops_per_clip).tolist()))
        return [
            self._executor.submit(self._read_block, block, data.crop_frames)
            for block in batched(requests, _BLOCK_CLIPS)
        ]

    def _shuffle_epoch(self, epoch: int) -> IntArray:
        indices = self.index.training_indices
        rng = np.random.default_rng([self._seed, _EPOCH_SEED, epoch])
        blocks = rng.permutation(ceil_div(len(indices), _BLOCK_CLIPS))
        order = (blocks[:, None] * _BLOCK_CLIPS + np.arange(_BLOCK_CLIPS)).ravel()
        return np.asarray(indices[order[order < len(indices)]])

    def _read_block(self, requests: tuple[_Request, ...], frame_count: int) -> list[Crop]:
        crops = []
        with ClipOpener() as opener:
            for clip, positions in requests:
                try:
                    crops += read_crops(opener, clip, self._spec, frame_count, positions)
                except InputError as error:
                    if clip.id not in self.unreadable_ids:
                        _logger.warning("skipping the clip %r: %s", clip.id, error)
                    self.unreadable_ids.add(clip.id)
        return crops
