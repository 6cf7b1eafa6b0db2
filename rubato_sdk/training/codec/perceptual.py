"""The perceptual loss: the distance between hidden states of a frozen wav2vec 2.0 model."""

from __future__ import annotations

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rubato_sdk.arithmetic import round_up
from rubato_sdk.audio.resampling import SincResampler
from rubato_sdk.codecs.rubato.model import TRAINING_FILTER
from rubato_sdk.errors import InputError, ModelError, get_first_line, require_extra
from rubato_sdk.spec import RUBATO
from rubato_sdk.training.codec.losses import LossMask
from rubato_sdk.training.codec.recipe import LossRecipe


class DifferentiableResampler(nn.Module):
    """The codec's `SincResampler` as a transposed convolution of its impulse responses."""

    kernel: Tensor

    def __init__(self, source_rate: int, target_rate: int) -> None:
        super().__init__()
        period_count = math.gcd(source_rate, target_rate)
        down_factor = source_rate // period_count
        self._up_factor = target_rate // period_count
        margin = round_up(source_rate // 100, down_factor)  # 10 ms exceeds the filter's radius
        self._padding = margin * self._up_factor // down_factor
        impulses = np.eye(down_factor, down_factor + 2 * margin, margin, np.float32)
        responses = [
            SincResampler(source_rate, target_rate, TRAINING_FILTER).resample_final(impulse)
            for impulse in impulses
        ]
        self.register_buffer("kernel", torch.from_numpy(np.stack(responses))[:, None])

    def forward(self, audio: Tensor) -> Tensor:
        """Resample `[batch, samples]`, which must be a whole number of output samples long."""
        phases = audio.reshape(len(audio), -1, len(self.kernel)).transpose(1, 2)
        with torch.autocast(audio.device.type, enabled=False):
            output = F.conv_transpose1d(phases, self.kernel, None, self._up_factor, self._padding)
        return output[:, 0]


class PerceptualLoss(nn.Module):
    """Compares the hidden states `layers[0]` to `layers[1]` of `model`, a `Wav2Vec2Model`.

    `model` is frozen, and loses its deeper layers. Raises `InputError` if it has too few.
    """

    def __init__(self, model: nn.Module, layers: tuple[int, int], output_rate: int) -> None:
        super().__init__()
        first_index, last_index = layers
        encoder_layers = model.get_submodule("encoder.layers")
        assert isinstance(encoder_layers, nn.ModuleList)
        if last_index > len(encoder_layers):
            raise InputError(
                f"losses.perceptual_layers ends at {last_index}, but the perceptual model has "
                f"{len(encoder_layers)} layers"
            )
        del encoder_layers[last_index + 1 :]  # the last hidden state may have a final norm
        self._state_indices = slice(first_index, last_index + 1)
        self.model = model.requires_grad_(False).eval()
        self.resampler: nn.Module = nn.Identity()
        if output_rate != RUBATO.input_rate:
            self.resampler = DifferentiableResampler(output_rate, RUBATO.input_rate)

    def forward(self, output: Tensor, audio: Tensor, mask: LossMask) -> Tensor:
        """Return the mean squared error between the codec's `output` and its 16 kHz `audio`."""
        actual_states = self._compute_states(self.resampler(output))
        with torch.no_grad():
            expected_states = self._compute_states(audio)
        errors = [
            mask.compute_mean((actual.float() - expected.float()).square())
            for actual, expected in zip(actual_states, expected_states, strict=True)
        ]
        return torch.stack(errors).mean()

    def _compute_states(self, audio: Tensor) -> list[Tensor]:
        return list(self.model(audio, output_hidden_states=True).hidden_states[self._state_indices])


def load_perceptual_loss(recipe: LossRecipe, output_rate: int) -> PerceptualLoss:
    """Load `recipe.perceptual_model`, a hub id or a directory, or raise `ModelError`."""
    with require_extra("train"):
        from transformers import Wav2Vec2Model

    try:
        model = Wav2Vec2Model.from_pretrained(recipe.perceptual_model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise ModelError(
            f"can't load the perceptual model {recipe.perceptual_model} ({get_first_line(error)}): "
            "set losses.perceptual_model to its directory, or set losses.perceptual=0"
        ) from error
    return PerceptualLoss(model, recipe.perceptual_layers, output_rate)
