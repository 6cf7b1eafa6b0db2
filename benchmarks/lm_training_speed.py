"""A training step of SmolLM2-135M, against `transformers.Trainer` with PEFT on the same batch.

python benchmarks/lm_training_speed.py
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import peft
import torch
import transformers
from common import SAMPLE, Report

from rubato_sdk import Vocabulary
from rubato_sdk.corpus import tokenize
from rubato_sdk.lm import CorpusView, Prompter, TrainingRows, extend
from rubato_sdk.runtime.capabilities import has_native_bfloat16
from rubato_sdk.runtime.process import configure_process
from rubato_sdk.training.lm.options import LanguageModelOptions
from rubato_sdk.training.lm.train import prepare_training

BATCH_SIZE = 3  # copies of the sample, which fill the default batch of the flat layout
LORA_RANK = 16


class StepTimer(transformers.TrainerCallback):
    """Times `step_count` steps after a warm-up step, and then raises `StopIteration`."""

    def __init__(self, clock: Callable[[], float], step_count: int) -> None:
        self._clock = clock
        self._step_count = step_count
        self._times: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        self._times.append(self._clock())
        if len(self._times) > self._step_count:
            raise StopIteration

    def compute_median_seconds(self) -> float:
        return statistics.median(end - start for start, end in pairwise(self._times))


def time_our_step(base_model: str, corpus: Path, timer: StepTimer, **options: object) -> float:
    run_options = LanguageModelOptions(repeats=[BATCH_SIZE], length_share=0, **options)
    run = prepare_training(base_model, corpus, corpus.with_name("run"), run_options)
    with suppress(StopIteration):
        run.train(on_step=timer.on_step_end)
    return timer.compute_median_seconds()


def time_peer_step(base_model: str, corpus: Path, timer: StepTimer, *, bfloat16: bool) -> float:
    tokenizer = transformers.AutoTokenizer.from_pretrained(base_model)
    model = transformers.AutoModelForCausalLM.from_pretrained(base_model, dtype=torch.float32)
    vocabulary = extend(tokenizer, model, Vocabulary.from_pretrained(corpus))
    view = CorpusView(corpus, repeat=BATCH_SIZE)
    rows = TrainingRows(view, Prompter(tokenizer, vocabulary), context=2048, pack=False)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=LORA_RANK,
        target_modules="all-linear",
        trainable_token_indices=list(vocabulary.token_ids.values()),
    )
    arguments = transformers.TrainingArguments(
        corpus.with_name("peer"),
        max_steps=100,
        per_device_train_batch_size=BATCH_SIZE,
        bf16=bfloat16,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        peft.get_peft_model(model, config), arguments, rows.collate, rows, callbacks=[timer]
    )
    with suppress(StopIteration):
        trainer.train()
    return timer.compute_median_seconds()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=2, help="timed steps for each figure")
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time, not wall time")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    configure_process()
    report = Report()
    with tempfile.TemporaryDirectory() as directory:
        manifest = Path(directory, "manifest.jsonl")
        manifest.write_text(json.dumps({"audio": str(SAMPLE), "text": "Some sounds hurry past."}))
        corpus = Path(directory, "tokens")
        tokenize(manifest, corpus, "mimi-warp")

        def time_step(function: Callable[..., float], **options: object) -> float:
            timer = StepTimer(clock, arguments.steps)
            return function(arguments.base_model, corpus, timer, **options)

        job = "a step on 17 s of speech"
        seconds = time_step(time_our_step, lora_rank=LORA_RANK)
        peer_seconds = time_step(time_peer_step, bfloat16=False)
        report.add_speedup(f"{job}, LoRA", seconds, peer_seconds, "`Trainer` and PEFT", 2)
        if has_native_bfloat16():
            peer_seconds = time_step(time_peer_step, bfloat16=True)
            report.add_speedup(f"{job}, LoRA", seconds, peer_seconds, "the same with `bf16`")
        stacked_seconds = time_step(time_our_step, lora_rank=LORA_RANK, layout="stacked")
        report.add_speedup(f"{job}, stacked LoRA", stacked_seconds, seconds, "flat")
        report.add_row(f"{job}, all weights", f"{time_step(time_our_step):.2f} s")
    report.finish()


if __name__ == "__main__":
    main()
