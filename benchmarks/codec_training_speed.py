"""Times full-size bfloat16 training steps of RubatoCodec. It uses seeded weights only.

PYTHONPATH=. python benchmarks/codec_training_speed.py [--device DEVICE] [--tiny]

On a GPU it times each phase of a run, and computes the duration of a 100,000-step fine-tune. On a
CPU it runs one step of one crop with every loss, and checks the peak memory. `--tiny` rehearses
the GPU's procedure with small models.
"""

import argparse
import math
import resource
import statistics
import tempfile
from pathlib import Path

import torch
from common import Report, time_call
from helpers.codec_training import make_tiny_recipe, write_clips
from helpers.support import make_speech
from transformers import Wav2Vec2Config, Wav2Vec2Model

from rubato_sdk.codecs.rubato.checkpoint import convert_parameters_to_buffers
from rubato_sdk.codecs.rubato.model import RubatoModel
from rubato_sdk.codecs.rubato.w2vbert import W2vBert, W2vBertConfig
from rubato_sdk.config.pretrained import parse_codec_spec
from rubato_sdk.sources.source import resolve_source
from rubato_sdk.training.codec.clip_index import ClipIndex
from rubato_sdk.training.codec.initialization import initialize_codec
from rubato_sdk.training.codec.loader import CropLoader
from rubato_sdk.training.codec.model import CodecTrainingModel
from rubato_sdk.training.codec.perceptual import PerceptualLoss
from rubato_sdk.training.codec.presets import build_recipe
from rubato_sdk.training.codec.recipe import CodecRecipe
from rubato_sdk.training.codec.task import CodecTask
from rubato_sdk.training.config import TrainingConfig
from rubato_sdk.training.distributed import DistributedContext
from rubato_sdk.training.task import TrainingStep, move_batch

FINE_TUNE_STEPS = 100_000
MAX_CPU_GIGABYTES = 20
TIMED_STEPS = 3


def build_seeded_models(recipe: CodecRecipe, width: int) -> tuple[RubatoModel, PerceptualLoss]:
    """At a `width` of 1024, the frozen models have the sizes of w2v-BERT 2.0 and XLS-R 300M."""
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 16}
    w2vbert = W2vBert(W2vBertConfig(**sizes), recipe.model["semantic_layer_index"])
    convert_parameters_to_buffers(w2vbert)
    codec = RubatoModel(parse_codec_spec(recipe.model, "seeded"), recipe.model, w2vbert)
    initialize_codec(codec)
    config = Wav2Vec2Config(
        **sizes,
        num_hidden_layers=24,
        conv_dim=[width // 2] * 7,
        conv_bias=True,
        feat_extract_norm="layer",
        do_stable_layer_norm=True,
    )
    layers = recipe.losses.perceptual_layers
    return codec, PerceptualLoss(Wav2Vec2Model(config), layers, codec.spec.output_rate)


def run_codec_training(report: Report, device_name: str, is_tiny: bool) -> None:
    """Report the time of a step in each phase, without reading the data, and the peak memory."""
    device = torch.device(device_name)
    is_memory_check = device.type == "cpu" and not is_tiny
    recipe = build_recipe("paper", {"data.batch_size": 1} if is_memory_check else {})
    if is_tiny:
        recipe = make_tiny_recipe({"steps": FINE_TUNE_STEPS, "model.semantic_layer_index": 1})
    context = DistributedContext(device)
    torch.manual_seed(0)
    with device:
        codec, perceptual_loss = build_seeded_models(recipe, 32 if is_tiny else 1024)
        model = CodecTrainingModel(codec, recipe).to(device)

    with tempfile.TemporaryDirectory() as directory:
        # The clips are band-limited, so the step includes the masks' cost.
        clips = [(make_speech(7, 16_000, seed), 16_000, {}) for seed in range(3)]
        with (
            ClipIndex(resolve_source(write_clips(Path(directory), clips)), 1) as index,
            CropLoader(index, codec.spec, recipe, context) as loader,
        ):
            task = CodecTask(model, recipe, loader, {}, perceptual_loss=perceptual_loss.to(device))
            batch = move_batch(task.load_batch(0), device)
    groups = task.build_optimizers(TrainingConfig(recipe.steps))

    def run_step(progress: float) -> None:
        step = TrainingStep(round(progress * recipe.steps), groups, context)
        with torch.autocast(device.type, torch.bfloat16):
            loss = task.run_step(batch, step)["loss"].item()
        assert math.isfinite(loss)

    job = f"codec training, {recipe.data.batch_size} x {recipe.data.crop_seconds:g} s"
    if is_memory_check:
        run_step(recipe.losses.perceptual_start)
        peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        report.check_below(f"{job}: peak memory", peak_bytes / 1e9, MAX_CPU_GIGABYTES, "GB")
        return
    phases = {
        "reconstruction": (0, recipe.losses.adversarial_start),
        "adversarial": (recipe.losses.adversarial_start, recipe.losses.perceptual_start),
        "perceptual": (recipe.losses.perceptual_start, 1),
    }
    total_seconds = 0.0
    for name, (start, end) in phases.items():
        run_step(start)
        seconds = statistics.median(time_call(run_step, start) for _ in range(TIMED_STEPS))
        report.add_row(f"{job}: a step of the {name} phase", f"{seconds:.2f} s")
        total_seconds += seconds * (end - start) * FINE_TUNE_STEPS
    report.add_row(f"{job}: {FINE_TUNE_STEPS:,} steps", f"{total_seconds / 3600:.1f} hours")
    if device.type == "cuda":
        peak_bytes = torch.cuda.max_memory_allocated(device)
        report.add_row(f"{job}: peak GPU memory", f"{peak_bytes / 1e9:.1f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="use small models and inputs")
    options = parser.parse_args()
    report = Report()
    run_codec_training(report, options.device, options.tiny)
    report.finish()


if __name__ == "__main__":
    main()
