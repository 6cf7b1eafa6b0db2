"""The clip index, the crops and the shuffled batches."""

import math
import tarfile
import tracemalloc
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import scipy.signal
import torch
from helpers.codec_training import make_tiny_recipe, write_clips
from helpers.support import SAMPLE

from rubato_sdk import InputError
from rubato_sdk.audio.resampling import SincResampler, resample_audio
from rubato_sdk.codecs.rubato.model import TRAINING_FILTER
from rubato_sdk.sources.clip import Clip
from rubato_sdk.sources.loader import ClipOpener, read_clip
from rubato_sdk.sources.source import resolve_source
from rubato_sdk.spec import RUBATO
from rubato_sdk.training.codec.clip_index import ClipIndex
from rubato_sdk.training.codec.crops import read_crops
from rubato_sdk.training.codec.loader import CropLoader
from rubato_sdk.training.codec.spectra import detect_cutoff
from rubato_sdk.training.distributed import DistributedContext


def make_noise(sample_count):
    return np.random.default_rng(0).uniform(-0.5, 0.5, sample_count).astype(np.float32)


def read_file_crops(directory, samples, sample_rate, positions, **columns):
    write_clips(directory, [(samples, sample_rate, {})])
    clip = Clip("0", str(directory / "0.wav"), columns={"bandwidth_hz": math.inf} | columns)
    with ClipOpener() as opener:
        return read_crops(opener, clip, RUBATO, 20, positions)


@contextmanager
def open_loader(source, overrides=None, world_size=1, worker_count=1):
    context = DistributedContext(torch.device("cpu"), world_size=world_size)
    with (
        ClipIndex(resolve_source(source), 1) as index,
        CropLoader(index, RUBATO, make_tiny_recipe(overrides), context, worker_count) as loader,
    ):
        yield loader


def make_numbered_source(directory, count):
    """Clip `n` is a constant of `(n + 1) / 100`."""
    clips = [(np.full(8000, (index + 1) / 100), 16_000, {}) for index in range(count)]
    return write_clips(directory, clips)


def load_clip_numbers(loader, batch_indices):
    batches = [loader.load_batch(index)["audio"][:, 0] for index in batch_indices]
    return (100 * torch.cat(batches) - 1).round().int().tolist()


@pytest.mark.parametrize("sample_rate", [8000, 11_025, 16_000, 22_051, 44_100, 48_000])
def test_crops_are_aligned_slices_of_the_whole_resampled_recording(tmp_path, sample_rate):
    samples = make_noise(2 * sample_rate)
    crops = read_file_crops(tmp_path, samples, sample_rate, [0, 0.7, 0.9999])
    for field, rate in (("audio", 16_000), ("target", 44_100)):
        whole = samples
        if rate != sample_rate:
            whole = SincResampler(sample_rate, rate, TRAINING_FILTER).resample_final(samples)
        for crop, start in zip(crops, (0, 112, 160), strict=True):  # in units of 10 ms
            expected = whole[start * rate // 100 : (start + 40) * rate // 100]
            np.testing.assert_allclose(getattr(crop, field), expected, atol=1e-6)
            assert crop.frame_count == 20


def test_short_clip_is_padded_with_zeros(tmp_path):
    (crop,) = read_file_crops(tmp_path, make_noise(1000), 16_000, [0.9])
    assert crop.frame_count == 4
    np.testing.assert_array_equal(crop.audio, np.pad(make_noise(1000), (0, 5400)))
    assert crop.target.shape == (17_640,)
    assert not crop.target[2757:].any()


def test_long_clip_is_cropped_without_reading_all_of_it(tmp_path):
    samples = make_noise(600 * 16_000)
    write_clips(tmp_path, [(samples, 16_000, {})])
    clip = Clip("0", str(tmp_path / "0.wav"), columns={"bandwidth_hz": math.inf})
    tracemalloc.start()
    with ClipOpener() as opener:
        crops = read_crops(opener, clip, RUBATO, 20, [0.5, 0.9999999])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < samples.nbytes / 4
    np.testing.assert_array_equal(crops[0].audio, samples[160 * 29_980 :][:6400])
    np.testing.assert_array_equal(crops[1].audio, samples[-6400:])


@pytest.mark.parametrize(
    ("sample_rate", "columns", "expected"),
    [(16_000, {}, 7200), (48_000, {}, math.inf), (48_000, {"bandwidth_hz": 11_000}, 11_000)],
)
def test_bandwidth_follows_sample_rate_and_column(tmp_path, sample_rate, columns, expected):
    (crop,) = read_file_crops(tmp_path, make_noise(sample_rate), sample_rate, [0], **columns)
    assert crop.bandwidth_hz == expected


def test_cutoff_is_detected_in_upsampled_speech_but_not_in_a_gradual_slope():
    speech, sample_rate = read_clip(Clip("sample", str(SAMPLE)))
    assert detect_cutoff(speech, sample_rate) == math.inf
    for low_rate in (8000, 16_000):
        upsampled = resample_audio(resample_audio(speech, sample_rate, low_rate), low_rate, 44_100)
        cutoff_hz = detect_cutoff(np.round(upsampled * 32768) / 32768, 44_100)
        assert 0.8 < cutoff_hz / (low_rate / 2) < 1
    sloped = scipy.signal.lfilter(*scipy.signal.butter(2, 0.05), make_noise(44_100))
    assert detect_cutoff(sloped, 44_100) == detect_cutoff(np.zeros(5000), 44_100) == math.inf


def test_held_out_speakers_have_no_training_clips():
    speakers = ["main"] * 300 + [f"speaker {index % 50}" for index in range(150)]
    clips = [Clip(str(index), "a.wav", columns={"speaker": s}) for index, s in enumerate(speakers)]
    with ClipIndex(clips, 5) as index:
        held_out = {speakers[int(clip.id)] for clip in index.read_clips(index.held_out_indices)}
    assert len(held_out) == 5
    assert index.training_indices.tolist() == [
        clip_index for clip_index, speaker in enumerate(speakers) if speaker not in held_out
    ]


@pytest.mark.parametrize("columns", [{}, {"speaker": "only"}])
def test_clips_are_held_out_if_speakers_cannot_be(columns):
    clips = [Clip(str(index), "a.wav", columns=columns) for index in range(100)]
    with ClipIndex([*clips, Clip("bad", "b.wav", error="invalid")], 32) as index:
        assert (len(index.held_out_indices), index.skipped_count) == (5, 1)
        assert sorted([*index.held_out_indices, *index.training_indices]) == list(range(100))
    with pytest.raises(InputError, match="at least two clips"):
        ClipIndex(clips[:1], 32)


@pytest.mark.parametrize("world_size", [1, 2])
def test_each_epoch_has_each_training_clip_once(tmp_path, world_size):
    with open_loader(make_numbered_source(tmp_path, 25), world_size=world_size) as loader:
        epochs = [load_clip_numbers(loader, range(start, start + 12)) for start in (0, 12)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == loader.index.training_indices.tolist()
    assert epochs[0] != epochs[1]


def test_batch_depends_only_on_its_index(source):
    with open_loader(source) as loader:
        expected = [loader.load_batch(index) for index in range(8)]
    with open_loader(source, worker_count=3) as loader:
        for index in (7, 2, 5):
            torch.testing.assert_close(loader.load_batch(index), expected[index], rtol=0, atol=0)


def test_compressed_archive_is_read(tmp_path):
    source = make_numbered_source(tmp_path / "source", 9)
    with tarfile.open(tmp_path / "shard.tar.gz", "w:gz") as archive:
        for path in sorted(source.glob("*.wav")):
            archive.add(path, path.name)
    with open_loader(tmp_path / "shard.tar.gz") as loader:
        assert sorted(load_clip_numbers(loader, range(4))) == loader.index.training_indices.tolist()


def test_unreadable_clips_are_replaced_and_named(tmp_path, caplog):
    source = make_numbered_source(tmp_path, 9)
    with open_loader(source) as loader:
        bad_index, *good_indices = loader.index.training_indices.tolist()
        (source / f"{bad_index}.wav").write_text("not audio")
        counts = Counter(load_clip_numbers(loader, range(8)))
    assert (sorted(counts), counts.total()) == (good_indices, 16)
    assert loader.unreadable_ids == {str(bad_index)}
    assert caplog.text.count(f"skipping the clip '{bad_index}'") == 1

    for path in source.glob("*.wav"):
        path.write_text("not audio")
    with open_loader(source) as loader, pytest.raises(InputError, match="none of 4 training clips"):
        loader.load_batch(0)


def test_buffers_that_exceed_memory_are_rejected(source):
    overrides = {"data.batch_size": 65_536, "data.crops_per_clip": 256}
    with pytest.raises(InputError, match="shuffle buffers"), open_loader(source, overrides):
        pass
