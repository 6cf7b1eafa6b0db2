"""Presets, overrides, schedules and initial weights."""

import json

import pytest
import torch
from helpers.codec_training import make_tiny_recipe
from helpers.seeded_rubato import FILES
from helpers.seeded_weights import make_seeded_tensor

from rubato_sdk import InputError
from rubato_sdk.training.codec.discriminators import build_discriminators
from rubato_sdk.training.codec.model import draw_depths
from rubato_sdk.training.codec.presets import build_recipe
from rubato_sdk.training.codec.train import build_codec


def test_paper_preset_has_the_authors_sizes():
    build_recipe("paper", {"model.codec_decoder.depth": 1})  # must not change the preset
    recipe = build_recipe()
    assert recipe.model == json.loads((FILES / "config.released.json").read_text())
    with torch.device("meta"):
        discriminators = build_discriminators(recipe.discriminators)
    millions = [
        sum(parameter.numel() for parameter in family.parameters()) / 1e6
        for family in (discriminators[:8], discriminators[8:])
    ]
    assert millions == pytest.approx([16.5, 18.1], abs=0.05)


def test_learning_rate_follows_the_authors_schedule():
    rates = map(build_recipe().compute_learning_rate, [0, 1500, 3000, 51_500, 100_000])
    assert list(rates) == pytest.approx([1e-5, 3.25e-5, 1e-4, 6e-5, 2e-5])
    assert build_recipe("paper", {"steps": 1000}).compute_learning_rate(100) == 1e-4


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.batch": 2}, "no setting 'data.batch'; its section has batch_size"),
        ({"steps.count": 2}, "no section 'steps'"),
        ({"data.batch_size": 0}, r"data\.batch_size"),
        ({"losses.mel": float("nan")}, r"losses\.mel"),
        ({"losses.perceptual_layers": [3, 2]}, "must not decrease"),
        ({"discriminators.periods": [], "discriminators.fft_sizes": []}, "both be empty"),
        ({"train": "decoder"}, "needs start_from"),
        ({"start_from": "rubato", "model.firing.mode": "stride"}, r"model\.firing\.mode can't"),
    ],
)
def test_invalid_override_is_named(overrides, message):
    with pytest.raises(InputError, match=message):
        build_recipe("small", overrides)


def test_quantizer_dropout_draws_every_depth_for_its_fraction_of_the_batch():
    torch.manual_seed(0)
    depths = draw_depths(1000, 16, 0.5)
    assert set(depths[:500].tolist()) == set(range(1, 17))
    assert set(depths[500:].tolist()) == {16}


def test_initial_weights_are_the_authors():
    torch.manual_seed(0)
    state = build_codec(build_recipe("small")).state_dict()
    for name, tensor in state.items():
        if name.endswith((".filter", ".window")):
            expected = torch.from_numpy(make_seeded_tensor(name, tensor.shape))
            torch.testing.assert_close(tensor, expected)
        elif name.endswith(("weight_g", "original0")):
            direction = state[name.replace("_g", "_v").replace("original0", "original1")]
            torch.testing.assert_close(tensor.flatten(), direction.flatten(1).norm(dim=1))
        elif name.endswith(("conv1.weight", "embed.weight", "emb.weight", "emb_dur.weight")):
            assert tensor.std() == pytest.approx(0.02, rel=0.05)
        elif name.endswith("bias"):
            is_zero = "CodecEnc" in name or any(
                part in name for part in ("conv1", "conv2", "embed", "residual_layers", "norm")
            )
            assert tensor.any() != is_zero, name


def test_dropout_is_active_only_in_training_mode():
    backbone = build_codec(make_tiny_recipe()).generator.backbone
    frames = torch.randn(1, 5, 16)
    expected = backbone(frames)
    backbone.set_dropout(0.1)
    assert not torch.equal(backbone(frames), expected)
    assert torch.equal(backbone.eval()(frames), expected)
