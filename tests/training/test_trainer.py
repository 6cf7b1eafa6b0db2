"""`Trainer` and `TrainingTask`, checked on a GAN against a plain PyTorch loop."""

import os
import signal
import subprocess
from dataclasses import replace

import pytest
import torch
from helpers import tiny_gan
from helpers.support import ROOT, TWO_RANK_COMMAND
from helpers.tiny_gan import CONFIG, DISCRIMINATOR_START_STEP, TinyGanTask
from helpers.training import read_logged_losses

from rubato_sdk import InputError, ModelError
from rubato_sdk.cli.train_options import show_training_progress
from rubato_sdk.training.config import TrainingConfig
from rubato_sdk.training.trainer import Trainer, read_run_settings


def train_reference_gan(world_size=1, bfloat16=False):
    """Train in one process on the mean loss of each step's `world_size` batches."""
    gan = tiny_gan.build_gan()
    optimizers = {
        name: torch.optim.AdamW(gan.get_submodule(name).parameters(), betas=betas)
        for name, betas in tiny_gan.BETAS.items()
    }

    def update_network(name, losses, update_count):
        gan.zero_grad()
        torch.stack(losses).mean().backward()
        parameters = gan.get_submodule(name).parameters()
        torch.nn.utils.clip_grad_norm_(parameters, tiny_gan.MAX_GRADIENT_NORMS[name])
        optimizers[name].param_groups[0]["lr"] = tiny_gan.SCHEDULES[name](update_count)
        optimizers[name].step()

    autocast = torch.autocast("cpu", torch.bfloat16, enabled=bfloat16)
    for step_index in range(CONFIG.steps):
        pairs = []
        for batch_index in range(world_size * step_index, world_size * (step_index + 1)):
            real_samples = tiny_gan.make_real_samples(batch_index)
            with autocast:
                pairs.append(
                    (real_samples, tiny_gan.generate_samples(gan, real_samples, batch_index))
                )
        is_adversarial = step_index >= DISCRIMINATOR_START_STEP
        if is_adversarial:
            with autocast:
                losses = [tiny_gan.compute_discriminator_loss(gan, *pair) for pair in pairs]
            update_network("discriminator", losses, step_index - DISCRIMINATOR_START_STEP)
        with autocast:
            losses = [tiny_gan.compute_generator_loss(gan, *pair, is_adversarial) for pair in pairs]
        update_network("generator", losses, step_index)
    return dict(gan.named_parameters())


def assert_parameters_match(run_directory, expected):
    actual = torch.load(run_directory / "gan.pt")
    torch.testing.assert_close({name: actual[name] for name in expected}, expected)


def assert_runs_equal(first_directory, second_directory):
    assert read_logged_losses(first_directory) == read_logged_losses(second_directory)
    states = [torch.load(path / "gan.pt") for path in (first_directory, second_directory)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.fixture(autouse=True)
def disable_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.mark.parametrize("bfloat16", [False, True])
def test_gan_matches_reference_loop(tmp_path, bfloat16):
    metrics_by_step = {}
    trainer = Trainer(TinyGanTask(), replace(CONFIG, bfloat16=bfloat16), tmp_path)
    trainer.run(on_step=metrics_by_step.__setitem__)
    assert_parameters_match(tmp_path, train_reference_gan(bfloat16=bfloat16))
    adversarial_steps = [step for step, metrics in metrics_by_step.items() if len(metrics) == 2]
    assert adversarial_steps == [4, 5, 6, 7, 8]


def test_gan_resumes_exactly_at_every_step(tmp_path):
    Trainer(TinyGanTask(noise_scale=0.3), CONFIG, tmp_path / "uninterrupted").run()
    tiny_gan.train_one_step_per_run(tmp_path / "resumed")
    assert_runs_equal(tmp_path / "resumed", tmp_path / "uninterrupted")


@pytest.mark.slow
def test_gan_on_two_ranks_matches_reference_loop_and_resumes_exactly(tmp_path):
    python_path = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    subprocess.run(
        [*TWO_RANK_COMMAND, "--module", "helpers.tiny_gan", tmp_path],
        env=os.environ | {"PYTHONPATH": python_path},
        check=True,
        timeout=300,
    )
    assert_parameters_match(tmp_path / "noiseless", train_reference_gan(world_size=2))
    assert_runs_equal(tmp_path / "resumed", tmp_path / "uninterrupted")
    with pytest.raises(InputError, match="ranks 2, not 1"):
        Trainer(TinyGanTask(), CONFIG, tmp_path / "noiseless")


def test_completed_run_exports_again(tmp_path):
    Trainer(TinyGanTask(), CONFIG, tmp_path).run()
    (tmp_path / "gan.pt").unlink()
    Trainer(TinyGanTask(), CONFIG, tmp_path).run(on_step=lambda *_: pytest.fail("a step ran"))
    assert_parameters_match(tmp_path, train_reference_gan())


def test_nonfinite_gradient_keeps_last_checkpoint(tmp_path):
    Trainer(TinyGanTask(), CONFIG, tmp_path).run(minutes=0)
    checkpoint = (tmp_path / "training.pt").read_bytes()
    task = TinyGanTask()
    task.model.generator[0].weight.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(InputError, match=r"step 2 \(generator_gradient_norm is nan\)"):
        Trainer(task, CONFIG, tmp_path).run(save_every=1)
    assert (tmp_path / "training.pt").read_bytes() == checkpoint


def test_inactive_group_rejects_update(tmp_path):
    task = TinyGanTask()
    task.run_step = lambda batch, step: step.update_parameters("discriminator", torch.zeros(()))
    with pytest.raises(ValueError, match="start_step=3"):
        Trainer(task, CONFIG, tmp_path).run()


def test_duplicate_optimizer_key_is_rejected(tmp_path):
    task = TinyGanTask()
    group = task.build_optimizers(CONFIG)["generator"]
    task.build_optimizers = lambda config: {"first": group, "second": group}
    with pytest.raises(ValueError, match="'generator' is already in use"):
        Trainer(task, CONFIG, tmp_path)


def test_changed_settings_are_rejected(tmp_path):
    assert read_run_settings(tmp_path) is None
    Trainer(TinyGanTask(), CONFIG, tmp_path).run(minutes=0)
    assert read_run_settings(tmp_path)["steps"] == 8
    with pytest.raises(InputError, match=r"noise_scale 0\.0, not 0\.5; seed 0, not 1"):
        Trainer(TinyGanTask(noise_scale=0.5), replace(CONFIG, seed=1), tmp_path)


def test_checkpoint_without_muon_setting_resumes(tmp_path):
    Trainer(TinyGanTask(), CONFIG, tmp_path).run(minutes=0)
    state = torch.load(tmp_path / "training.pt")
    del state["identity"]["muon"]
    torch.save(state, tmp_path / "training.pt")
    Trainer(TinyGanTask(), CONFIG, tmp_path).run()
    assert_parameters_match(tmp_path, train_reference_gan())


def test_unusable_output_directory_is_rejected(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match="is not empty"):
        Trainer(TinyGanTask(), CONFIG, tmp_path)
    with pytest.raises(InputError, match="is a file"):
        Trainer(TinyGanTask(), CONFIG, tmp_path / "notes.txt")
    (tmp_path / "training.pt").write_bytes(b"truncated")
    with pytest.raises(ModelError, match="can't resume"):
        Trainer(TinyGanTask(), CONFIG, tmp_path)


@pytest.mark.parametrize(("name", "value"), [("steps", 0), ("learning_rate", torch.nan)])
def test_invalid_config_is_rejected(name, value):
    with pytest.raises(InputError, match=name):
        replace(CONFIG, **{name: value})


def test_learning_rate_has_warmup_and_cosine_decay():
    config = TrainingConfig(steps=300, learning_rate=2, warmup_steps=100)
    learning_rates = [config.compute_learning_rate(index) for index in (0, 100, 150, 300)]
    assert learning_rates == pytest.approx([0.02, 1.5, 1, 0])


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_during_a_step_saves_a_checkpoint_that_resumes_exactly(tmp_path, signal_number):
    class InterruptedTask(TinyGanTask):
        def run_step(self, batch, step):
            if step.index == 4:
                signal.raise_signal(signal_number)
                signal.raise_signal(signal_number)  # as `timeout` does
            return super().run_step(batch, step)

    handler = signal.getsignal(signal_number)
    with pytest.raises(SystemExit) as exit_info, show_training_progress(CONFIG.steps) as on_step:
        Trainer(InterruptedTask(), CONFIG, tmp_path).run(on_step=on_step)
    assert exit_info.value.code == 128 + signal_number
    assert signal.getsignal(signal_number) == handler
    trainer = Trainer(TinyGanTask(), CONFIG, tmp_path)
    assert trainer.completed_steps == 5
    trainer.run()
    assert_parameters_match(tmp_path, train_reference_gan())


def test_signal_outside_the_training_loop_exits_at_once():
    with pytest.raises(SystemExit), show_training_progress(1):
        signal.raise_signal(signal.SIGINT)
        pytest.fail("the signal was deferred")
