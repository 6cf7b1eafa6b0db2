"""The training forward pass, the losses and their gradients equal the authors'."""

import re
import zlib

import numpy as np
import pytest
import torch
from helpers.seeded_rubato import FILES, assert_golden, copy_with_config, load_goldens
from helpers.seeded_weights import make_seeded_state, make_speech_signal

from rubato_sdk.runtime.transfer import Lengths
from rubato_sdk.training.codec.losses import (
    LossMask,
    compute_adversarial_losses,
    compute_discriminator_losses,
    compute_mel_losses,
    compute_semantic_loss,
)
from rubato_sdk.training.codec.model import CodecTrainingModel
from rubato_sdk.training.codec.presets import build_recipe
from rubato_sdk.training.codec.task import CodecTask
from rubato_sdk.training.codec.train import build_codec

pytestmark = pytest.mark.slow
GOLDENS = load_goldens("training")
FFT_SIZES = [32 << index for index in range(8)]
CASES = ("main", "stride", "fullband")
INPUT_KEYS = {
    "seeds",
    "depths",
    "input_crc",
    "target_crc",
    "generator_names",
    "discriminator_names",
}


def convert_name(name):
    """Map a tensor's name in the authors' training checkpoint to `CodecTrainingModel`'s."""
    if name.startswith(("fc_post_s", "SemanticDecoder")):
        return re.sub(r"^\w+", f"semantic_head.{int(name.startswith('Semantic'))}", name)
    if "discriminator" not in name:
        return re.sub(
            r"parametrizations.weight.original(\d)",
            lambda match: f"weight_{'gv'[int(match[1])]}",
            f"codec.{name}",
        )
    index, layer = re.findall(r"\d+", name.replace("output_conv", "5"))[:2]
    tensor_name = {
        "bias": "bias",
        "weight_g": "parametrizations.weight.original0",
        "weight_v": "parametrizations.weight.original1",
    }[name.rpartition(".")[2]]
    return f"discriminators.{int(index) + 8 * name.startswith('spec')}.convs.{layer}.{tensor_name}"


def build_model(directory):
    recipe = build_recipe(
        "paper",
        {
            "start_from": str(directory),
            "dropout": 0,
            "data.crop_seconds": 2,
            "discriminators.period_channels": [1, 4, 16, 32, 32],
            "discriminators.spectrogram_channels": [2, 4, 8, 16, 32],
        },
    )
    model = CodecTrainingModel(build_codec(recipe), recipe)
    state = make_seeded_state(FILES / "tensors.training.tiny.tsv")
    keys = model.load_state_dict(
        {convert_name(name): torch.from_numpy(array) for name, array in state.items()}, strict=False
    )
    assert not keys.unexpected_keys
    assert all(name.startswith("codec.") for name in keys.missing_keys)
    return model, recipe


def make_batch():
    audio = np.stack([make_speech_signal(32_000, seed=seed) for seed in GOLDENS["seeds"]])
    target = np.stack([make_speech_signal(4800, 2400, seed) for seed in GOLDENS["seeds"]])
    return {
        "audio": torch.from_numpy(audio),
        "target": torch.from_numpy(target),
        "frame_counts": torch.full((3,), 100),
        "bandwidths_hz": torch.full((3,), torch.inf),
        "depths": torch.from_numpy(GOLDENS["depths"]),
    }


def compute_gradient_norms(model, loss, names_key):
    parameters = [model.get_parameter(convert_name(name)) for name in GOLDENS[names_key]]
    gradients = torch.autograd.grad(
        loss.sum(), parameters, retain_graph=True, materialize_grads=True
    )
    return torch.stack([gradient.norm() for gradient in gradients])


class RecordingStep:
    """A `TrainingStep` that records each group's loss, and updates nothing."""

    index = 0

    def __init__(self, is_adversarial):
        self.losses = {}
        self._is_adversarial = is_adversarial

    def is_active(self, group_name):
        return self._is_adversarial

    def update_parameters(self, group_name, loss):
        self.losses[group_name] = loss


def compute_discriminator_arrays(model, output, target):
    arguments = (model.discriminators, output, target, LossMask())
    losses = (*compute_discriminator_losses(*arguments), *compute_adversarial_losses(*arguments))
    names = ("loss_real", "loss_fake", "loss_adversarial", "loss_feature_matching")
    return dict(zip(names, losses, strict=True))


def compute_codec_arrays(model, recipe, is_adversarial):
    batch = make_batch()
    features = model.codec.extract_semantic_features(batch["audio"], None)
    frame_counts = Lengths.from_host([100] * 3, torch.device("cpu"))
    output = model(batch["audio"], features, frame_counts, batch["depths"])
    step = RecordingStep(is_adversarial)
    CodecTask(model, recipe, None, {}).run_step(batch, step)
    arrays = {
        "codes": output.codes.transpose(1, 2),
        "durs": output.durations,
        "loss_mel": compute_mel_losses(output.audio, batch["target"], 2400, FFT_SIZES, LossMask()),
        "loss_semantic": compute_semantic_loss(
            output.semantic_prediction, features, output.durations
        ),
        "loss_vq": output.vq_losses,
        "loss_total": step.losses["generator"],
    }
    gradient_names = ["total"]
    if is_adversarial:
        arrays |= compute_discriminator_arrays(model, output.audio, batch["target"])
        arrays["wave"] = output.audio
        arrays["semantic_prediction"] = output.semantic_prediction
        arrays["gradient_discriminator"] = compute_gradient_norms(
            model, step.losses["discriminator"], "discriminator_names"
        )
        gradient_names += ["mel", "semantic", "vq", "adversarial", "feature_matching"]
    for name in gradient_names:
        loss = arrays[f"loss_{name}"]
        arrays[f"gradient_{name}"] = compute_gradient_norms(model, loss, "generator_names")
    return arrays


def assert_case(case, arrays):
    assert {f"{case}.{name}" for name in arrays} == {key for key in GOLDENS if key.startswith(case)}
    for name, actual in arrays.items():
        tolerance = 5e-4 if name.startswith("gradient") else 2e-5 * actual.is_floating_point()
        assert_golden(actual.detach(), GOLDENS[f"{case}.{name}"], tolerance)


def test_inputs_and_parameter_names_are_the_goldens(tiny_rubato):
    assert {key for key in GOLDENS if not key.startswith(CASES)} == INPUT_KEYS
    batch = make_batch()
    for name, key in (("audio", "input_crc"), ("target", "target_crc")):
        assert zlib.crc32(np.rint(32768 * batch[name].numpy()).astype("<i2")) == GOLDENS[key]
    model, _ = build_model(tiny_rubato)
    expected = {model.get_parameter(convert_name(name)) for name in GOLDENS["generator_names"]}
    assert set(model.get_generator_parameters()) == expected


def test_adaptive_placement(tiny_rubato):
    assert_case("main", compute_codec_arrays(*build_model(tiny_rubato), is_adversarial=True))


def test_uniform_placement(tiny_rubato, tmp_path):
    directory = copy_with_config(tiny_rubato, tmp_path / "codec", {"firing.mode": "stride"})
    assert_case("stride", compute_codec_arrays(*build_model(directory), is_adversarial=False))


def test_full_band_losses(tiny_rubato):
    model, _ = build_model(tiny_rubato)
    target, output = (
        torch.from_numpy(make_speech_signal(22_050, 44_100, seed))[None] for seed in (0, 1)
    )
    arrays = compute_discriminator_arrays(model, output.requires_grad_(), target)
    arrays["loss_mel"] = compute_mel_losses(output, target, 44_100, FFT_SIZES, LossMask())
    for name in ("mel", "adversarial", "feature_matching"):
        (gradient,) = torch.autograd.grad(arrays[f"loss_{name}"].sum(), output, retain_graph=True)
        arrays[f"gradient_{name}"] = gradient.norm()
    assert_case("fullband", arrays)
