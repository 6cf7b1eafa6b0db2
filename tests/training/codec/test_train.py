"""Whole runs: resuming, ranks, fine-tuning, identities and the feature cache."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import torch
from helpers.codec_training import (
    TINY_MODEL,
    TINY_TRAINING,
    make_tiny_recipe,
    run_training,
    write_clips,
)
from helpers.seeded_rubato import FILES
from helpers.support import RUBATO_COMMAND, TWO_RANK_COMMAND, make_speech, wait_until
from helpers.training import read_logged_losses
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

from rubato_sdk import Budget, Detokenizer, InputError, Tokenizer, Vocabulary
from rubato_sdk.cli import app
from rubato_sdk.codecs.registry import load_codec_model
from rubato_sdk.codecs.rubato.w2vbert import W2vBert
from rubato_sdk.corpus import Corpus, tokenize
from rubato_sdk.runtime.transfer import Lengths
from rubato_sdk.training.codec.model import CodecTrainingModel
from rubato_sdk.training.codec.train import build_codec

DECODER_PREFIXES = ("firing.", "fc_post_a.", "generator.backbone", "generator.up", "generator.head")


def build_arguments(source, directory, overrides=None):
    settings = TINY_TRAINING | TINY_MODEL | (overrides or {})
    assignments = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
    return ["train", "codec", str(source), str(directory), "--preset=small", *assignments]


def get_losses(metrics):
    return {step: values["loss"] for step, values in metrics.items()}


@pytest.fixture(scope="module")
def completed_run(source, tmp_path_factory):
    directory = tmp_path_factory.mktemp("codec-run")
    return directory, run_training(source, directory)


def test_run_has_phases_scores_and_audio(completed_run):
    directory, metrics = completed_run
    assert ["adversarial" in values for values in metrics.values()] == [False, False, True, True]
    scores = {"mel", "si_sdr", "codebook_usage", "codebook_perplexity"}
    assert {f"held_out_{name}" for name in scores} <= metrics[4].keys()
    tags = EventAccumulator(str(directory / "curves")).Reload().Tags()
    assert sorted(tags["audio"]) == ["clip_0/decoded", "clip_0/original"]


def test_trained_codec_meets_its_budget_and_equals_the_training_model(completed_run):
    directory, _ = completed_run
    audio = make_speech(1.01, 16_000)
    tokenizer = Tokenizer.from_pretrained(directory, device="cpu")
    events = tokenizer.encode(audio, 16_000, correct_audio=False)
    assert len(events) == Budget.from_pretrained(directory).events(
        samples=16_160, sample_rate=16_000
    )
    expected = load_codec_model(directory)(torch.from_numpy(audio)[None])
    np.testing.assert_array_equal(events.codes, expected.codes[0])
    with Detokenizer.from_pretrained(directory, device="cpu").pool(2) as pool:
        stream = pool.open()
        stream.push(events)
        stream.finish()
        decoded = np.concatenate(list(stream))
    np.testing.assert_allclose(decoded, expected.audio[0].detach(), atol=1e-5)


def test_resumed_run_has_the_same_losses_and_weights(source, completed_run, tmp_path):
    directory, expected = completed_run
    metrics = {}
    for _ in range(4):
        metrics |= run_training(source, tmp_path, minutes=0)
    assert get_losses(metrics) == get_losses(expected)
    weights = [load_file(path / "model.safetensors") for path in (tmp_path, directory)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    with pytest.raises(InputError, match=r"losses\.mel 45\.0, not 1\.0"):
        run_training(source, tmp_path, {"losses.mel": 1})


def test_gradient_checkpointing_does_not_change_the_losses(source, completed_run, tmp_path):
    metrics = run_training(source, tmp_path, {"gradient_checkpointing": True})
    assert get_losses(metrics) == pytest.approx(get_losses(completed_run[1]), rel=1e-5)


@pytest.mark.slow
def test_killed_run_resumes_with_the_same_losses(source, tmp_path):
    overrides = {"steps": 20, "losses.adversarial_start": 0.1}
    arguments = [*build_arguments(source, tmp_path / "killed", overrides), "--save-every=3"]
    with subprocess.Popen([*RUBATO_COMMAND, *arguments]) as process:
        try:
            wait_until((tmp_path / "killed" / "training.pt").exists, timeout=200)
        finally:
            process.kill()
    resumed = get_losses(run_training(source, tmp_path / "killed", overrides))
    expected = get_losses(run_training(source, tmp_path / "whole", overrides))
    assert 0 < len(resumed) < 20
    assert resumed.items() <= expected.items()


@pytest.mark.slow
def test_two_ranks_train_together(source, completed_run, tmp_path):
    command = [*TWO_RANK_COMMAND, "--no-python", *RUBATO_COMMAND]
    command += [*build_arguments(source, tmp_path), "--json"]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=400).stdout
    assert json.loads(output)["step"] == 4
    losses = read_logged_losses(tmp_path)
    assert list(losses) == [1, 2, 3, 4]
    assert losses[1] != pytest.approx(completed_run[1][1]["loss"])  # rank 1 has other crops
    with pytest.raises(InputError, match="ranks 2, not 1"):
        run_training(source, tmp_path)


def test_uniform_placement_is_the_default_of_the_codec_and_its_vocabulary(source, tmp_path):
    arguments = build_arguments(source, tmp_path / "codec", {"steps": 1})
    result = CliRunner().invoke(app, [*arguments, "--placement=uniform"], catch_exceptions=False)
    assert "step 1 of 1, on 6 clips (0 skipped)" in result.stdout
    Vocabulary.from_pretrained(tmp_path / "codec").save(tmp_path / "vocabulary")
    for name in ("codec", "vocabulary"):
        events = Tokenizer.from_pretrained(tmp_path / name).encode(make_speech(0.8), 24_000)
        assert events.durations.tolist() == [4] * 10


@pytest.mark.parametrize("part", ["decoder", "quantizer-and-decoder", "all"])
def test_only_a_decoder_fine_tune_keeps_a_corpus_valid(source, tiny_rubato, tmp_path, part):
    codec = tmp_path / "codec"
    corpus = tmp_path / "corpus"
    recordings = write_clips(tmp_path / "recordings", [(make_speech(0.3), 24_000, {})])
    tokenize(recordings, corpus, tiny_rubato)
    run_training(source, codec, {"start_from": str(tiny_rubato), "train": part, "steps": 2})

    before, after = (load_file(path / "model.safetensors") for path in (tiny_rubato, codec))
    expected_names = (FILES / "tensors.tiny.tsv").read_text().splitlines()[1:]
    assert after.keys() == {line.partition("\t")[0] for line in expected_names}
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert all(any(name.startswith(prefix) for name in changed) for prefix in DECODER_PREFIXES)
    assert any(name.startswith("CodecEnc") for name in changed) == (part == "all")

    events = Corpus(corpus)["0"]
    detokenizer = Detokenizer.from_pretrained(codec)
    write_clips(recordings, [(make_speech(0.3, seed=seed), 24_000, {}) for seed in (0, 1)])
    if part == "decoder":
        assert all(name.startswith(DECODER_PREFIXES) for name in changed)
        assert len(detokenizer.decode(events)) == 48 * events.frames
        tokenize(recordings, corpus, codec)
        assert len(Corpus(corpus)) == 2
        return
    with pytest.raises(InputError, match=events.codec.identity):
        detokenizer.decode(events)
    with pytest.raises(InputError, match=events.codec.identity):
        tokenize(recordings, corpus, codec)


@pytest.mark.slow
def test_feature_cache_replaces_w2vbert_and_keeps_the_losses(
    source, tiny_rubato, tmp_path, monkeypatch
):
    overrides = {"start_from": str(tiny_rubato), "data.crop_variants": 1, "steps": 5}
    cache = tmp_path / "cache"

    def train(name, **options):
        return get_losses(run_training(source, tmp_path / name, overrides, **options))

    expected = train("cold", feature_cache=cache)
    paths = list(cache.rglob("*.safetensors"))
    assert len(paths) == 6  # one for each clip, though there were 10 crops
    assert train("uncached", minutes=0)[1] == pytest.approx(expected[1], rel=1e-2)

    paths[0].write_bytes(b"corrupt")
    crop_counts = []
    extract_features = W2vBert.extract_features

    def count_crops(self, audio, *arguments):
        crop_counts.append(len(audio))
        return extract_features(self, audio, *arguments)

    monkeypatch.setattr(W2vBert, "extract_features", count_crops)
    assert train("warm", feature_cache=cache) == pytest.approx(expected, rel=1e-3)
    assert crop_counts == [1, 1]  # the corrupt entry, and the held-out clip


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Mismatch dtype")
def test_new_codec_trains_in_bfloat16_with_w2vbert_and_the_perceptual_loss(
    source, tiny_rubato, tiny_wav2vec2, tmp_path
):
    overrides = {
        "model.semantic_model": str(tiny_rubato / "w2vbert.tiny"),
        "model.semantic_layer_index": 2,
        "model.output_sr": 24_000,
        "model.codec_decoder.output_hop_length": 240,
        "model.codec_decoder.output_n_fft": 480,
        "gradient_checkpointing": True,
        "losses.perceptual": 1,
        "losses.perceptual_start": 0.75,
        "losses.perceptual_model": str(tiny_wav2vec2),
        "losses.perceptual_layers": [1, 2],
    }
    metrics = run_training(source, tmp_path / "codec", overrides | {"bfloat16": True})
    assert ["perceptual" in values for values in metrics.values()] == [False, False, False, True]
    expected = run_training(source, tmp_path / "float32", overrides, minutes=0)[1]["loss"]
    assert 0 < abs(metrics[1]["loss"] - expected) < 0.05 * expected
    events = Tokenizer.from_pretrained(tmp_path / "codec").encode(make_speech(0.2), 24_000)
    assert len(Detokenizer.from_pretrained(tmp_path / "codec").decode(events)) == 4800


def test_padded_crop_is_encoded_as_it_would_be_alone(tiny_rubato):
    recipe = make_tiny_recipe({"start_from": str(tiny_rubato)})
    model = CodecTrainingModel(build_codec(recipe), recipe).eval()
    audio = torch.from_numpy(make_speech(0.32, 16_000))[None]
    outputs = []
    for padded in (audio, torch.nn.functional.pad(audio, (0, 3200))):
        frame_counts = Lengths.from_host([16], audio.device)
        features = model.codec.extract_semantic_features(padded, frame_counts.device)
        outputs.append(model(padded, features, frame_counts))
    alone, padded = outputs
    assert torch.equal(padded.codes, alone.codes)
    torch.testing.assert_close(padded.vq_losses, alone.vq_losses, rtol=1e-4, atol=0)
    torch.testing.assert_close(padded.audio[:, : 16 * 48], alone.audio)


def test_invalid_runs_are_rejected_and_write_nothing(source, tiny_mimi, tiny_rubato, tmp_path):
    output = tmp_path / "output"
    with pytest.raises(InputError, match="must be a RubatoCodec, but it is mimi"):
        run_training(source, output, {"start_from": str(tiny_mimi)})
    with pytest.raises(InputError, match=r"data\.crop_variants"):
        run_training(source, output, feature_cache=tmp_path / "cache")
    with pytest.raises(InputError, match="need more than 8192"):
        run_training(source, output, {"losses.mel_fft_sizes": [16_384]})
    for arguments, message in ((["--set=steps"], "KEY=VALUE"), (["--steps=9"], "4 by --set")):
        result = CliRunner().invoke(app, [*build_arguments(source, output), *arguments])
        assert message in str(result.exception)
    assert not any(tmp_path.iterdir())
    shutil.copytree(tiny_rubato, output)
    with pytest.raises(InputError, match="is not empty"):
        run_training(source, output, {"start_from": str(output)})
