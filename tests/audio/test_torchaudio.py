"""torchaudio as an oracle and a source of tensors, if it can be imported."""

import numpy as np
import pytest
import torch
from helpers.support import make_speech

from rubato_sdk.audio.resampling import SincResampler
from rubato_sdk.codecs.rubato.model import TRAINING_FILTER

try:
    import torchaudio
except (ImportError, OSError):  # Its extension module must match the build of torch.
    pytest.skip("needs torchaudio", allow_module_level=True)


@pytest.mark.parametrize("sample_rate", [8000, 22_050, 24_000, 44_100, 48_000])
def test_rubato_resampler_matches_torchaudio(sample_rate):
    noise = (
        np.random.default_rng(sample_rate).uniform(-1, 1, sample_rate // 2 + 7).astype(np.float32)
    )
    expected = torchaudio.functional.resample(torch.tensor(noise).double(), sample_rate, 16_000)
    actual = SincResampler(sample_rate, 16_000, TRAINING_FILTER).resample_final(noise)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_channels_first_tensors_are_accepted(tokenizer):
    stereo = torch.tensor(np.stack([make_speech(1, 16_000, seed) for seed in (0, 1)]))
    tensor = torchaudio.transforms.Resample(16_000, 24_000)(stereo)
    assert tensor.shape == (2, 24_000)
    assert tokenizer.encode(tensor, 24_000) == tokenizer.encode(tensor.mean(0).numpy(), 24_000)
