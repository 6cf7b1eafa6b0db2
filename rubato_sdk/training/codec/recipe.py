"""`CodecRecipe`: every setting that determines the result of a codec's training run."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import msgspec

from rubato_sdk.spec import RUBATO

_Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 16)]
_Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
_Weight = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
_Beta = Annotated[float, msgspec.Meta(ge=0, lt=1)]
_Channels = tuple[_Count, _Count, _Count, _Count, _Count]


class _Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class DataRecipe(_Section, frozen=True):
    """How crops are drawn. The authors' recipe has neither mask."""

    batch_size: _Count = 16
    """Crops in a batch, on each rank. The paper's ablations have 64 over all ranks."""
    crop_seconds: Annotated[float, msgspec.Meta(ge=0.2, le=30)] = 6.0
    crops_per_clip: Annotated[int, msgspec.Meta(ge=1, le=256)] = 1
    """Crops from each clip in an epoch. More crops amortize decoding the clip."""
    crop_variants: _Count | None = None
    """If set, the crops repeat after this many epochs, so that their features can be cached."""
    buffer_clips: _Count = 256
    """The size of the shuffle buffer."""
    held_out_clips: _Count = 32
    mask_padding: bool = True
    mask_empty_bands: bool = True
    """Whether the losses ignore the frequencies above each recording's bandwidth."""

    @property
    def crop_frames(self) -> int:
        """The number of frames in a crop."""
        return round(self.crop_seconds * RUBATO.grid)


class LossRecipe(_Section, frozen=True):
    """The weights of the losses, and the fractions of the run at which they start."""

    mel: _Weight = 15.0
    semantic: _Weight = 5.0
    vq: _Weight = 1.0
    adversarial: _Weight = 1.0
    feature_matching: _Weight = 1.0
    perceptual: _Weight = 1.0
    band_ceiling: _Weight = 15.0
    """Penalizes a masked band that is louder than the octave below it. Not the authors'."""
    mel_fft_sizes: Annotated[
        tuple[Annotated[int, msgspec.Meta(ge=32, le=1 << 14, multiple_of=32)], ...],
        msgspec.Meta(min_length=1),
    ] = (32, 64, 128, 256, 512, 1024, 2048, 4096)
    adversarial_start: _Fraction = 0.1
    perceptual_start: _Fraction = 0.85
    perceptual_model: str = "facebook/wav2vec2-xls-r-300m"
    perceptual_layers: tuple[_Count, _Count] = (10, 21)
    """The first and the last hidden state that the perceptual loss compares."""

    def __post_init__(self) -> None:
        if self.perceptual_layers[0] > self.perceptual_layers[1]:
            raise ValueError(f"perceptual_layers must not decrease; got {self.perceptual_layers}")


class DiscriminatorRecipe(_Section, frozen=True):
    """There is one discriminator for each period, and one for each FFT size."""

    periods: tuple[_Count, ...] = (2, 3, 5, 7, 11, 17, 23, 37)
    period_channels: _Channels = (16, 64, 256, 512, 512)
    fft_sizes: tuple[Annotated[int, msgspec.Meta(ge=2, le=1 << 14, multiple_of=2)], ...] = (
        216, 348, 568, 920, 1494, 2414, 3908, 6328,
    )  # fmt: skip
    spectrogram_channels: _Channels = (32, 64, 128, 256, 512)

    def __post_init__(self) -> None:
        if not self.periods and not self.fft_sizes:
            raise ValueError("periods and fft_sizes must not both be empty")


class OptimizerRecipe(_Section, frozen=True):
    """The settings of both AdamW optimizers."""

    learning_rate: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1e-4
    """The peak. The schedule starts at a tenth of it."""
    final_fraction: _Fraction = 0.2
    """The last learning rate, as a fraction of the peak."""
    warmup_steps: Annotated[int, msgspec.Meta(ge=0)] = 3000
    """The warmup never exceeds a tenth of the run."""
    betas: tuple[_Beta, _Beta] = (0.8, 0.9)
    weight_decay: _Fraction = 0.01


class CodecRecipe(_Section, frozen=True):
    """A training run's settings. The defaults are the authors'."""

    model: dict[str, Any] | None = None
    """The `config.json` of a codec that is trained from scratch."""
    start_from: str | None = None
    """The name, hub id or directory of a codec to fine-tune, if `model` is None."""
    steps: Annotated[int, msgspec.Meta(ge=1, le=1 << 40)] = 100_000
    seed: Annotated[int, msgspec.Meta(ge=0, le=1 << 31)] = 1024
    bfloat16: bool = True
    gradient_checkpointing: bool = True
    """Whether the acoustic encoder recomputes its activations in the backward pass."""
    train: Literal["all", "quantizer-and-decoder", "decoder"] = "all"
    """The part of the codec that is trained. Only "decoder" keeps the codec's identity."""
    dropout: _Beta = 0.1
    quantizer_dropout: _Fraction = 1.0
    """The fraction of each batch that is decoded from a random number of codebooks."""
    data: DataRecipe = DataRecipe()
    losses: LossRecipe = LossRecipe()
    discriminators: DiscriminatorRecipe = DiscriminatorRecipe()
    optimizer: OptimizerRecipe = OptimizerRecipe()

    def __post_init__(self) -> None:
        if (self.model is None) == (self.start_from is None):
            raise ValueError("exactly one of model and start_from must be set")
        if self.start_from is None and self.train != "all":
            raise ValueError(f"train={self.train!r} needs start_from, a codec to fine-tune")

    def compute_learning_rate(self, update_count: int) -> float:
        """Return an optimizer's learning rate after `update_count` of its own updates.

        The warmup is quadratic, and the decay is linear.
        """
        optimizer = self.optimizer
        warmup_steps = min(optimizer.warmup_steps, self.steps // 10)
        if update_count < warmup_steps:
            return optimizer.learning_rate * (0.1 + 0.9 * (update_count / warmup_steps) ** 2)
        progress = (update_count - warmup_steps) / (self.steps - warmup_steps)
        return optimizer.learning_rate * (1 - (1 - optimizer.final_fraction) * progress)
