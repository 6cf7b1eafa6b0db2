"""Scores a codec on held-out crops."""

from __future__ import annotations

import importlib.util
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rubato_sdk.arrays import Samples
from rubato_sdk.audio.resampling import resample_audio
from rubato_sdk.codecs.rubato.model import RubatoModel
from rubato_sdk.evaluation.audio_metrics import SAMPLE_RATE, compute_pesq, compute_stoi
from rubato_sdk.training.codec.crops import Crop
from rubato_sdk.training.codec.losses import LossMask, compute_mel_losses

_EPSILON = 1e-12


def validate_codec(
    codec: RubatoModel, crops: Sequence[Crop], mel_fft_sizes: Sequence[int]
) -> tuple[dict[str, float], list[Samples]]:
    """Return the mean scores of `crops` at full depth, and the decoded audio of each.

    PESQ is included if the `pesq` package is installed.
    """
    spec = codec.spec
    device = codec.fc_post_a.weight.device
    metrics: dict[str, Callable[[Samples, Samples], float | None]] = {
        "stoi": compute_stoi,
        "si_sdr": compute_si_sdr,
    }
    if importlib.util.find_spec("pesq"):
        metrics["pesq"] = compute_pesq
    scores = defaultdict(list)
    decoded = []
    codes = []
    for crop in crops:
        audio = torch.from_numpy(crop.audio[None, : crop.frame_count * spec.input_hop])
        output = codec(audio.to(device))
        codes.append(output.codes[0])
        decoded.append(output.audio[0].cpu().numpy())
        mel_loss = _compute_mel_loss(output.audio, crop, spec.output_rate, mel_fft_sizes)
        scores["mel"].append(mel_loss)
        pair = [
            resample_audio(samples[: len(decoded[-1])], spec.output_rate, SAMPLE_RATE)
            for samples in (crop.target, decoded[-1])
        ]
        for name, metric in metrics.items():
            if (score := metric(*pair)) is not None:
                scores[name].append(score)
    if codes:
        usage, perplexity = measure_codebook_usage(torch.cat(codes), spec.codebook_size)
        scores["codebook_usage"] = usage.tolist()
        scores["codebook_perplexity"] = perplexity.tolist()
    return {f"held_out_{name}": float(np.mean(values)) for name, values in scores.items()}, decoded


def _compute_mel_loss(
    output: Tensor, crop: Crop, sample_rate: int, fft_sizes: Sequence[int]
) -> float:
    target = torch.from_numpy(crop.target[None]).to(output.device)
    mask = LossMask(
        valid_fractions=output.new_tensor([output.shape[1] / target.shape[1]]),
        bandwidths_hz=output.new_tensor([crop.bandwidth_hz]),
    )
    output = F.pad(output, (0, target.shape[1] - output.shape[1]))
    output, target = (mask.mask_audio(audio, sample_rate) for audio in (output, target))
    return compute_mel_losses(output, target, sample_rate, fft_sizes, mask).sum().item()


def compute_si_sdr(reference: Samples, decoded: Samples) -> float | None:
    """Return the scale-invariant signal-to-distortion ratio in dB, or None for silence."""
    if not reference.any():
        return None
    signal = reference.astype(np.float64)
    signal *= signal @ decoded / (signal @ signal)
    distortion = decoded - signal
    return float(10 * np.log10((signal @ signal + _EPSILON) / (distortion @ distortion + _EPSILON)))


def measure_codebook_usage(codes: Tensor, codebook_size: int) -> tuple[Tensor, Tensor]:
    """Return each codebook's used fraction and perplexity in `codes` `[events, depth]`."""
    counts = torch.zeros(codebook_size, codes.shape[1], device=codes.device)
    counts.scatter_add_(0, codes, torch.ones_like(codes, dtype=counts.dtype))
    return (counts > 0).float().mean(0), torch.special.entr(counts / len(codes)).sum(0).exp()
