"""A codec's files: their identities, and loading them into a model."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path

import safetensors.torch
import torch

from rubato_sdk.codecs.base import CodecModel
from rubato_sdk.config.hub import fetch_model_file, read_model_config
from rubato_sdk.config.pretrained import parse_codec_spec
from rubato_sdk.io.files import PathLike, open_atomic_path
from rubato_sdk.runtime.checkpoint import WEIGHTS_FILE, Checkpoint
from rubato_sdk.runtime.device import Runtime
from rubato_sdk.spec import BUILT_IN, CodecSpec


@dataclass(frozen=True, kw_only=True)
class CheckpointLayout:
    """The submodules of an architecture, named by their prefixes in its checkpoint."""

    quantizer: str
    encoder: tuple[str, ...]
    decoder: tuple[str, ...]
    float32: tuple[str, ...]
    """The submodules that run in float32 for every runtime dtype."""
    allows_unexpected_tensors: bool
    scheme: int = 1
    """Increment this when the same durations and codes would decode to different audio."""


class CodecCheckpoint:
    """The config and weights at `spec.source`. `self.spec` has their sizes and identities.

    Raises:
        InputError: If the files do not match the codec that `spec` identifies.
        ModelError: If the files can't be downloaded or read.
    """

    def __init__(self, spec: CodecSpec, layout: CheckpointLayout) -> None:
        self.layout = layout
        self.config = read_model_config(spec.source, spec.revision)
        parsed_spec = parse_codec_spec(self.config, spec.source, spec.name)
        self.weights = Checkpoint(
            fetch_model_file(spec.source, WEIGHTS_FILE, spec.revision),
            allow_unexpected=layout.allows_unexpected_tensors,
        )
        built_in_spec = BUILT_IN[spec.name]
        is_pinned = (spec.source, spec.revision) == (built_in_spec.source, built_in_spec.revision)
        if is_pinned and built_in_spec.identity and not Path(spec.source).is_dir():
            self.spec = built_in_spec
        else:
            identity, encoder_identity = self.compute_identities(spec.grid)
            self.spec = replace(
                parsed_spec,
                identity=identity,
                encoder_identity=encoder_identity,
                revision=spec.revision,
            )
        self.spec.check_same(spec, "the saved settings")

    def compute_identities(self, grid: int) -> tuple[str | None, str | None]:
        """Hash the quantizer's tensors, and the encoder's. Absent tensors give None."""
        salt = f"grid {grid} scheme {self.layout.scheme}"
        return self._hash_submodules((self.layout.quantizer,), salt), self._hash_submodules(
            self.layout.encoder, ""
        )

    def _hash_submodules(self, submodules: tuple[str, ...], salt: str) -> str | None:
        digest = hashlib.sha256(salt.encode())
        is_empty = True
        for submodule in submodules:
            for name, tensor in sorted(self.weights.read_tensors(f"{submodule}.").items()):
                digest.update(f"{name} {list(tensor.shape)}".encode())
                digest.update(tensor.float().numpy().data)
                is_empty = False
        return None if is_empty else digest.hexdigest()[:16]

    def load_trainable(self, model: CodecModel) -> None:
        """Load every tensor into `model`, in float32 on the CPU."""
        for name in (*self.layout.encoder, self.layout.quantizer, *self.layout.decoder):
            self.weights.load_trainable(model.get_submodule(name), f"{name}.")

    def load_for_inference(
        self, model: CodecModel, submodules: tuple[str, ...], runtime: Runtime
    ) -> None:
        """Load and optimize the quantizer and `submodules`. The others stay on the meta device."""
        model.network_dtype = runtime.dtype
        for name in (*submodules, self.layout.quantizer):
            self.weights.load_for_inference(
                model.get_submodule(name),
                f"{name}.",
                Runtime(runtime.device, torch.float32) if name in self.layout.float32 else runtime,
            )


def save_codec_model(model: CodecModel, directory: PathLike) -> None:
    """Write a trainable `model` in its authors' layout, which every `from_pretrained` accepts.

    `directory` is created if necessary, and receives `config.json` and `model.safetensors`.
    """
    Path(directory).mkdir(parents=True, exist_ok=True)
    tensors = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    with open_atomic_path(Path(directory, WEIGHTS_FILE)) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))
    with open_atomic_path(Path(directory, "config.json")) as temporary_path:
        temporary_path.write_text(json.dumps(model.checkpoint_config, indent=2), encoding="utf-8")
