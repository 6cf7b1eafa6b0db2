"""A disk cache of the frozen w2v-BERT's features, keyed by each crop's samples."""

from __future__ import annotations

import hashlib
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from rubato_sdk.codecs.rubato.model import RubatoModel
from rubato_sdk.io.files import PathLike, open_atomic_path

_VERSION = 1


class FeatureCache:
    """Stores one float16 file for each crop in `directory`. Ranks and runs may share it.

    w2v-BERT normalizes and attends over a whole crop, so only an identical crop can reuse features.
    The keys also cover w2v-BERT's weights and `bfloat16`, which says whether autocast is enabled.
    """

    def __init__(self, directory: PathLike, codec: RubatoModel, bfloat16: bool) -> None:
        self._directory = Path(directory)
        self._directory.mkdir(parents=True, exist_ok=True)
        self._codec = codec
        self._model_digest = hashlib.sha256(f"{_VERSION} {bfloat16}".encode())
        for tensor in codec.w2vbert.buffers():
            self._model_digest.update(tensor.cpu().contiguous().numpy().data)

    def load_features(self, audio: Tensor, lengths: Tensor | None) -> Tensor:
        """Return the codec's `extract_semantic_features`, rounded to float16, in float32.

        A crop whose file is missing or corrupt is computed and stored.
        """
        frame_counts = [audio.shape[1] // self._codec.spec.input_hop] * len(audio)
        if lengths is not None:
            frame_counts = lengths.tolist()
        paths = list(map(self._compute_path, audio.cpu(), frame_counts))
        cached = {path: _read_features(path) for path in paths}
        features = {path: tensor for path, tensor in cached.items() if tensor is not None}
        if missing := [index for index, path in enumerate(paths) if path not in features]:
            computed = self._codec.extract_semantic_features(
                audio[missing], None if lengths is None else lengths[missing]
            )
            for index, tensor in zip(missing, computed.half().cpu(), strict=True):
                features[paths[index]] = tensor
                _write_features(paths[index], tensor)
        return torch.stack([features[path] for path in paths]).to(audio.device).float()

    def _compute_path(self, crop: Tensor, frame_count: int) -> Path:
        digest = self._model_digest.copy()
        digest.update(f"{frame_count} ".encode())
        digest.update(crop.numpy().data)
        key = digest.hexdigest()
        return self._directory / key[:2] / f"{key[2:32]}.safetensors"


def _read_features(path: Path) -> Tensor | None:
    try:
        return safetensors.torch.load(path.read_bytes())["features"]
    except (FileNotFoundError, safetensors.SafetensorError):
        return None


def _write_features(path: Path, features: Tensor) -> None:
    path.parent.mkdir(exist_ok=True)
    with open_atomic_path(path) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save({"features": features.contiguous()}))
