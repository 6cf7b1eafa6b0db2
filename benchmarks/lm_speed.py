"""Flat and stacked generation, the grammar, adding tokens and training data, on SmolLM2.

python benchmarks/lm_speed.py
"""

import copy
import operator
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow
import torch
from common import Report, time_call, time_interleaved
from helpers.stacked_lm import run_segments
from helpers.support import make_random_events
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from rubato_sdk import Vocabulary
from rubato_sdk.corpus.settings import CorpusSettings
from rubato_sdk.corpus.store import CorpusStore
from rubato_sdk.lm import Grammar, Prompter, TrainingRows, extend, generation_options
from rubato_sdk.lm.duration_constraints import build_duration_limits
from rubato_sdk.lm.stacked_model import StackedModel
from rubato_sdk.lm.step_optimization import optimize_speech_steps
from rubato_sdk.tts.backend import Segment
from rubato_sdk.tts.lm_backend import LanguageModelBackend

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLE_TEXT = "a voice in the next room read out every line of the long letter quite slowly"
BATCH_SIZE = 32
MAX_DURATION = 16
REQUEST_COUNT = 8
REQUEST_SECONDS = 2
RANDOM_GENERATION_COUNT = 1000


def benchmark_extension(report: Report, output_directory: Path) -> None:
    """Time `extend` at depth 32, and loading the extended tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    model = AutoModelForCausalLM.from_pretrained(MODEL_NAME)
    vocabulary = Vocabulary.from_pretrained(depth=32)
    seconds = time_call(extend, tokenizer, model, vocabulary)
    report.check_below(f"`extend` with {vocabulary.size:,} tokens", seconds, 5, "s")
    tokenizer.save_pretrained(output_directory)
    seconds = time_call(AutoTokenizer.from_pretrained, output_directory)
    report.add_row(f"loading a tokenizer with {vocabulary.size:,} added tokens", f"{seconds:.2f} s")


@torch.inference_mode()
def benchmark_grammar(report: Report, model: torch.nn.Module, prompter: Prompter) -> None:
    """Time the grammar as a percentage of the model's decoding step."""
    vocabulary = prompter.vocabulary
    grammar = Grammar(vocabulary, seconds=10)
    logits = torch.randn(BATCH_SIZE, model.config.vocab_size)
    (prompt_ids,) = prompter("Hello there.")["input_ids"]
    for event_count in (2, 30):
        events = make_random_events(vocabulary.codec, event_count, max_duration=MAX_DURATION)
        ids = torch.cat([prompt_ids, torch.tensor(vocabulary.to_ids(events))]).repeat(BATCH_SIZE, 1)
        cache = model(ids[:1], use_cache=True, logits_to_keep=1).past_key_values
        cache.batch_repeat_interleave(BATCH_SIZE)
        grammar_seconds, step_seconds = time_interleaved(
            partial(grammar, ids, logits),
            partial(model, ids[:, -1:], past_key_values=cache, use_cache=True),
            runs=15,
        )
        job = (
            f"`Grammar`, batch size {BATCH_SIZE}, {ids.shape[1]} ids: "
            f"{1000 * grammar_seconds:.1f} of {1000 * step_seconds:.0f} ms"
        )
        report.check_below(job, 100 * grammar_seconds / step_seconds, 3, "% of a step")


def make_segment(vocabulary: Vocabulary, text: str, seed: int, seconds: float) -> Segment:
    limits = build_duration_limits(vocabulary, seconds)
    return Segment(
        text=text, seed=seed, frame_count=limits.frame_count, event_count=limits.event_count
    )


def benchmark_requests(report: Report, layout: str, backend: LanguageModelBackend) -> float:
    """Compare concurrent requests with one at a time, and return the seconds of one request."""
    words = SAMPLE_TEXT.split()
    segments = [
        make_segment(backend.vocabulary, " ".join(words[: 4 + seed]), seed, REQUEST_SECONDS)
        for seed in range(REQUEST_COUNT)
    ]
    run_segments(backend, [make_segment(backend.vocabulary, "warm-up", 0, 0.2)])
    start = time.perf_counter()
    solo_results = [run_segments(backend, [segment])[0] for segment in segments]
    solo_seconds = time.perf_counter() - start
    start = time.perf_counter()
    batch_results = run_segments(backend, segments)
    batch_seconds = time.perf_counter() - start
    job = f"{layout}, {REQUEST_COUNT} concurrent requests of {REQUEST_SECONDS} s"
    report.add_speedup(job, batch_seconds, solo_seconds, "one at a time", target=3)
    equal_count = sum(map(operator.eq, batch_results, solo_results))
    report.add_row(f"{job}: equal to their solo results", f"{equal_count} of {REQUEST_COUNT}")
    return solo_seconds / REQUEST_COUNT


def benchmark_random_generations(report: Report, backend: LanguageModelBackend) -> None:
    """Count the generations, of random texts, seeds and lengths, that miss their exact length."""
    rng = np.random.default_rng(0)
    segments = [
        make_segment(backend.vocabulary, rng.choice(SAMPLE_TEXT.split()), seed, seconds)
        for seed, seconds in enumerate(rng.uniform(0.05, 0.8, RANDOM_GENERATION_COUNT))
    ]
    failure_count = 0
    for batch in np.split(np.array(segments), 10):
        for segment, (events, error) in zip(batch, run_segments(backend, batch), strict=True):
            is_exact = (events.frames, len(events)) == (segment.frame_count, segment.event_count)
            failure_count += error is not None or not is_exact
    job = f"stacked, {RANDOM_GENERATION_COUNT:,} random generations: invalid or inexact"
    report.check_at_most(job, failure_count, 0, "")


def benchmark_generation(report: Report, flat_model: torch.nn.Module, prompter: Prompter) -> None:
    """Time both layouts, with `generate` and as a voice's backend. This modifies `flat_model`."""
    vocabulary = prompter.vocabulary
    torch.manual_seed(0)
    stacked_model = StackedModel(copy.deepcopy(flat_model), vocabulary).eval()
    for query in stacked_model.depth_transformer.head.queries:  # make codes depend on the backbone
        torch.nn.init.normal_(query.weight, std=0.02)
    inputs = prompter(" ".join(SAMPLE_TEXT.split()[:8]), length=REQUEST_SECONDS)

    def generate(model: torch.nn.Module, seconds: float) -> None:
        model.generate(**inputs, **generation_options(vocabulary, seconds=seconds), do_sample=True)

    models = {"flat": flat_model, "stacked": stacked_model}
    generate_seconds = {}
    backend_seconds = {}
    for layout, model in models.items():
        generate(model, 0.2)
        generate_seconds[layout] = time_call(generate, model, REQUEST_SECONDS)
        optimize_speech_steps(model, vocabulary)
        backend = LanguageModelBackend(model, prompter)
        backend_seconds[layout] = benchmark_requests(report, layout, backend)
    benchmark_random_generations(report, backend)

    job = f"{REQUEST_SECONDS} s of speech"
    peer = (generate_seconds["flat"], "transformers' `generate`, flat")
    report.add_speedup(f"flat, {job} from a voice", backend_seconds["flat"], *peer)
    report.add_speedup(f"stacked, {job} from `generate`", generate_seconds["stacked"], *peer, 4)
    report.add_speedup(
        f"stacked, {job} from a voice",
        backend_seconds["stacked"],
        backend_seconds["flat"],
        "flat",
        4,
    )
    speed = REQUEST_SECONDS / backend_seconds["stacked"]
    report.check_at_least("stacked, one request without decoding", speed, 1, "x real time")


def write_synthetic_corpus(directory: Path) -> None:
    """Write 100 hours of random clips of 2 to 15 s, with a new speaker every 50 clips."""
    vocabulary = Vocabulary.from_pretrained()
    rng = np.random.default_rng(0)
    words = SAMPLE_TEXT.split()
    store = CorpusStore.create(str(directory), CorpusSettings(vocabulary, "uniform", "float32"))
    for shard in range(42):
        records = []
        clip_events = []
        for index, event_count in enumerate(rng.integers(20, 150, 1000)):
            seed = 1000 * shard + index
            clip_events.append(
                make_random_events(
                    vocabulary.codec, event_count, seed=seed, max_duration=MAX_DURATION
                )
            )
            text = " ".join(rng.choice(words, event_count // 4))
            records.append(
                {"id": f"{shard}-{index}", "text": text, "speaker": f"{shard}-{index // 50}"}
            )
        store.write_shard(f"{shard:04}", shard, records, clip_events)


def benchmark_dataset(report: Report, prompter: Prompter, corpus: Path) -> None:
    """Time one epoch of `TrainingRows`, including its construction, with each sampler."""
    for sampler_name in ("`rows.batches`", "`shuffle=True`"):
        start = time.perf_counter()
        dataset = TrainingRows(corpus, prompter, context=4096, prompt_seconds=3, length_share=0.5)
        if sampler_name == "`rows.batches`":
            sampler_options = {"batch_sampler": dataset.batches(32_768)}
        else:
            sampler_options = {"batch_size": 8, "shuffle": True}
        loader = DataLoader(dataset, collate_fn=dataset.collate, **sampler_options)
        id_count = sum(batch["input_ids"].numel() for batch in loader)
        throughput = id_count / 1e6 / (time.perf_counter() - start)
        job = f"`TrainingRows`, construction and one epoch on one core, with {sampler_name}"
        report.check_at_least(job, throughput, 5, "M ids/s")


def main() -> None:
    report = Report()
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    model = AutoModelForCausalLM.from_pretrained(MODEL_NAME, dtype=torch.float32)
    prompter = Prompter(tokenizer, extend(tokenizer, model, Vocabulary.from_pretrained()))
    with tempfile.TemporaryDirectory() as directory:
        benchmark_extension(report, Path(directory, "tokenizer"))
        benchmark_grammar(report, model, prompter)
        benchmark_generation(report, model, prompter)
        torch.set_num_threads(1)
        pyarrow.set_cpu_count(1)
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        write_synthetic_corpus(Path(directory, "corpus"))
        benchmark_dataset(report, prompter, Path(directory, "corpus"))
    report.finish()


if __name__ == "__main__":
    main()
