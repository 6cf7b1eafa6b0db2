"""The masks, and the losses that have no golden."""

import copy

import numpy as np
import pytest
import torch
from helpers.codec_training import make_tiny_recipe
from helpers.support import make_speech

from rubato_sdk import InputError, ModelError
from rubato_sdk.audio.resampling import SincResampler
from rubato_sdk.codecs.rubato.model import TRAINING_FILTER
from rubato_sdk.training.codec.discriminators import build_discriminators
from rubato_sdk.training.codec.losses import (
    LossMask,
    compute_adversarial_losses,
    compute_band_ceiling_loss,
    compute_mel_losses,
)
from rubato_sdk.training.codec.perceptual import (
    DifferentiableResampler,
    PerceptualLoss,
    load_perceptual_loss,
)
from rubato_sdk.training.codec.validation import compute_si_sdr, measure_codebook_usage

SAMPLE_RATE = 16_000


def make_noise(seed, low_hz=0, high_hz=8000):
    """Return `[1, 16000]`, whose FFT bins are 1 Hz apart."""
    spectrum = np.fft.rfft(np.random.default_rng(seed).normal(0, 0.1, SAMPLE_RATE))
    spectrum[:low_hz] = 0
    spectrum[high_hz + 1 :] = 0
    return torch.from_numpy(np.fft.irfft(spectrum)).float()[None]


def compute_gradient(output, target, mask):
    """Return the gradient for `output` of the mel, adversarial and feature-matching losses."""
    discriminators = build_discriminators(make_tiny_recipe().discriminators)
    fake = mask.mask_audio(output.requires_grad_(), SAMPLE_RATE)
    real = mask.mask_audio(target, SAMPLE_RATE)
    mel_losses = compute_mel_losses(fake, real, SAMPLE_RATE, [256], mask)
    losses = torch.cat([mel_losses, *compute_adversarial_losses(discriminators, fake, real, mask)])
    return torch.autograd.grad(losses.sum(), output)[0][0]


def test_padding_has_no_gradient_and_does_not_dilute_the_loss():
    output = make_noise(0)
    target = make_noise(1)
    mask = LossMask(valid_fractions=torch.tensor([0.5]))
    gradient = compute_gradient(output, target, mask)
    assert gradient[:8000].all()
    assert not gradient[8000:].any()
    padded = [mask.mask_audio(audio, SAMPLE_RATE) for audio in (output, target)]
    actual = compute_mel_losses(*padded, SAMPLE_RATE, [256], mask)
    expected = compute_mel_losses(
        output[:, :8000], target[:, :8000], SAMPLE_RATE, [256], LossMask()
    )
    assert actual.item() == pytest.approx(expected.item(), rel=0.01)


@pytest.mark.parametrize("top_hz", [6000, 8000])
def test_empty_band_has_no_gradient(top_hz):
    mask = LossMask(bandwidths_hz=torch.tensor([4000.0]), top_hz=top_hz)
    spectrum = torch.fft.rfft(compute_gradient(make_noise(0), make_noise(1, 0, 4000), mask)).abs()
    is_masked = (torch.arange(8001) > 4000) & (torch.arange(8001) <= top_hz)
    assert spectrum[is_masked].max() < 1e-3 * spectrum[~is_masked].median()


def test_band_ceiling_allows_a_quieter_upper_band_and_penalizes_a_louder_one():
    target = make_noise(0, 0, 4000)
    mask = LossMask(bandwidths_hz=torch.tensor([4000.0]))
    quiet, loud = (
        compute_band_ceiling_loss(target + gain * make_noise(1, 4100), target, SAMPLE_RATE, mask)
        for gain in (0.5, 10)
    )
    assert quiet == 0
    assert 0.85 < loud < 1  # log10 of the gain, less the target's ripple
    full_band = LossMask(bandwidths_hz=torch.tensor([torch.inf]))
    assert compute_band_ceiling_loss(10 * target, target, SAMPLE_RATE, full_band) == 0


@pytest.mark.parametrize("sample_rate", [2400, 22_050, 44_100, 48_000])
def test_differentiable_resampler_equals_the_codecs(sample_rate):
    samples = make_speech(0.2, sample_rate)
    expected = SincResampler(sample_rate, SAMPLE_RATE, TRAINING_FILTER).resample_final(samples)
    actual = DifferentiableResampler(sample_rate, SAMPLE_RATE)(torch.from_numpy(samples)[None])
    np.testing.assert_allclose(actual[0], expected, atol=1e-6)


@pytest.mark.slow
def test_perceptual_loss_compares_the_chosen_hidden_states(tiny_wav2vec2):
    from transformers import Wav2Vec2Model

    model = Wav2Vec2Model.from_pretrained(tiny_wav2vec2)
    output = make_noise(0).requires_grad_()
    audio = make_noise(1)
    states = [
        torch.stack(model(signal, output_hidden_states=True).hidden_states[1:3])
        for signal in (output, audio)
    ]
    perceptual_loss = PerceptualLoss(copy.deepcopy(model).train(), (1, 2), SAMPLE_RATE)
    loss = perceptual_loss(output, audio, LossMask())
    torch.testing.assert_close(loss, torch.nn.functional.mse_loss(*states))
    loss.backward()
    assert output.grad.any()
    assert all(parameter.grad is None for parameter in perceptual_loss.parameters())
    with pytest.raises(InputError, match="ends at 21, but the perceptual model has 4 layers"):
        PerceptualLoss(model, (10, 21), SAMPLE_RATE)


@pytest.mark.slow
def test_missing_perceptual_model_error_gives_the_remedy(tmp_path):
    recipe = make_tiny_recipe({"losses.perceptual_model": str(tmp_path)})
    with pytest.raises(ModelError, match=r"losses\.perceptual=0"):
        load_perceptual_loss(recipe.losses, SAMPLE_RATE)


def test_si_sdr_ignores_scale():
    signal = make_noise(0, 0, 3999)[0].numpy()
    noise = make_noise(1, 4000)[0].numpy()
    noise *= np.linalg.norm(signal) / np.linalg.norm(noise) / 10
    assert compute_si_sdr(signal, 3 * (signal + noise)) == pytest.approx(20, abs=1e-3)


def test_codebook_usage_counts_each_codebook():
    usage, perplexity = measure_codebook_usage(torch.tensor([[0, 5], [1, 5], [2, 5], [3, 5]]), 8)
    assert usage.tolist() == [0.5, 0.125]
    assert perplexity.tolist() == pytest.approx([4, 1])
