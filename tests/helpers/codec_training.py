"""Tiny recipes and sources for codec training."""

import json

import soundfile

from helpers.support import make_speech
from rubato_sdk.training.codec.presets import build_recipe
from rubato_sdk.training.codec.train import train_codec

TINY_TRAINING = {
    "steps": 4,
    "dropout": 0.1,
    "data.batch_size": 2,
    "data.crop_seconds": 0.4,
    "data.crops_per_clip": 1,
    "data.buffer_clips": 4,
    "losses.mel_fft_sizes": [64, 256],
    "losses.band_ceiling": 15,
    "discriminators.periods": [3],
    "discriminators.period_channels": [2] * 5,
    "discriminators.fft_sizes": [64],
    "discriminators.spectrogram_channels": [2] * 5,
}
TINY_MODEL = {
    "model.codec_decoder.hidden_dim": 16,
    "model.codec_decoder.heads": 2,
    "model.codec_decoder.pos_emb_dim": 8,
    "model.codec_decoder.depth": 1,
    "model.codec_decoder.vq_dim": 16,
    "model.codec_decoder.quantizer.num_quantizers": 3,
}


def make_tiny_recipe(overrides=None):
    """Return a recipe whose steps 3 and 4 are adversarial."""
    overrides = overrides or {}
    model = {} if "start_from" in overrides else TINY_MODEL
    return build_recipe("small", TINY_TRAINING | model | overrides)


def write_clips(directory, clips):
    """Write `(samples, sample_rate, columns)` tuples as float WAV files with a manifest."""
    directory.mkdir(exist_ok=True)
    with (directory / "manifest.jsonl").open("w") as manifest:
        for index, (samples, sample_rate, columns) in enumerate(clips):
            soundfile.write(directory / f"{index}.wav", samples, sample_rate, "FLOAT")
            print(json.dumps({"audio": f"{index}.wav", "id": str(index)} | columns), file=manifest)
    return directory


def make_training_source(directory):
    """Write 7 clips, of which some are band-limited and some are shorter than a crop."""
    sizes = [(0.7, 16_000), (0.3, 8000), (0.6, 22_050), (0.25, 16_000)] * 2
    return write_clips(
        directory,
        [
            (make_speech(seconds, sample_rate, seed), sample_rate, {})
            for seed, (seconds, sample_rate) in enumerate(sizes[:7])
        ],
    )


def run_training(source, directory, overrides=None, **options):
    """Train a tiny recipe, and return each step's metrics by step number."""
    metrics = {}
    recipe = make_tiny_recipe(overrides)
    train_codec(source, directory, recipe, on_step=metrics.__setitem__, **options)
    return metrics
