"""Trains the same small stacked TTS on events and on fixed-rate Mimi, and compares the two.

python benchmarks/tts_comparison.py SENTENCES.txt TEST_SENTENCES.txt [--directory DIRECTORY]

Piper synthesizes the training speech. With the same `--directory`, an interrupted run resumes.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import REPOSITORY_ROOT, RUBATO_EXECUTABLE, Report, time_call

from rubato_sdk import Events, Vocabulary, configure_process
from rubato_sdk.evaluation.asr import SpeechRecognizer
from rubato_sdk.evaluation.comparison import bootstrap_ratio
from rubato_sdk.evaluation.mos import MosPredictor
from rubato_sdk.evaluation.text_metrics import count_transcript_errors
from rubato_sdk.runtime.device import Runtime
from rubato_sdk.tts import Voice

CODECS = ("mimi-warp", "mimi-fixed")
BATCH_SECONDS = 100  # both models see the same amount of speech in a step
Terms = list[tuple[float, float]]
"""Each sentence's numerator and denominator of a metric."""


def run_command(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)


def train_voices(options: argparse.Namespace, directory: Path) -> None:
    recordings = directory / "recordings"
    synthesize_script = REPOSITORY_ROOT / "lm" / "synthesize.py"
    run_command(
        sys.executable, synthesize_script, options.sentences, recordings, "--limit", options.limit
    )
    for codec in CODECS:
        corpus = directory / codec / "tokens"
        run_command(
            *(RUBATO_EXECUTABLE, "tokenize", recordings, corpus),
            *("--codec", codec, "--dtype", "bfloat16"),
        )
        batch_event_count = round(BATCH_SECONDS * Vocabulary.from_pretrained(corpus).rate)
        run_command(
            *(RUBATO_EXECUTABLE, "train", "tts", corpus, directory / codec / "voice"),
            *("--steps", options.steps, "--batch-events", batch_event_count),
            *("--learning-rate", 2e-3, "--muon", "--bfloat16"),
        )


def measure_voices(voices: list[Voice], texts: list[str]) -> dict[str, list[Terms]]:
    """Return each metric's terms for each voice. Generation is interleaved, for equal load."""
    metrics: dict[str, list[Terms]] = {}

    def add_term(name: str, voice_index: int, numerator: float, denominator: float) -> None:
        metrics.setdefault(name, [[] for _ in voices])[voice_index].append((numerator, denominator))

    runtime = Runtime.choose(None, None)
    recognizer = SpeechRecognizer(runtime)
    predictor = MosPredictor(runtime)
    for text in texts:
        for index, voice in enumerate(voices):
            events = Events.join(voice.events(text))
            elapsed = statistics.median(time_call(list, voice.events(text)) for _ in range(3))
            audio = voice.detokenizer.decode(events, sample_rate=16_000)
            (transcript,) = recognizer.transcribe([audio], "en")
            error_count, word_count = count_transcript_errors(text, transcript, "en")
            token_count = len(events) * voice.detokenizer.vocabulary.tokens_per_event
            add_term("WER, %", index, 100 * error_count, word_count)
            add_term("predicted MOS", index, predictor.predict(audio), 1)
            add_term("tokens a second", index, token_count, events.seconds)
            add_term("backbone steps a second", index, len(events), events.seconds)
            add_term("generation, ms for a second of speech", index, 1000 * elapsed, events.seconds)
    return metrics


def compare_terms(terms: Terms, baseline_terms: Terms) -> Terms:
    """Return paired terms whose pooled ratio is the difference of the two pooled ratios."""
    means = [statistics.fmean(weight for _, weight in side) for side in (terms, baseline_terms)]
    ratios = [
        statistics.fmean(value for value, _ in side) / mean
        for side, mean in zip((terms, baseline_terms), means, strict=True)
    ]
    # The delta method: each sentence contributes its residual from the pooled ratio.
    return [
        (
            ratios[0]
            - ratios[1]
            + (value - ratios[0] * weight) / means[0]
            - (baseline_value - ratios[1] * baseline_weight) / means[1],
            1,
        )
        for (value, weight), (baseline_value, baseline_weight) in zip(
            terms, baseline_terms, strict=True
        )
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", type=Path)
    parser.add_argument("test_sentences", type=Path)
    parser.add_argument("--directory", type=Path, help="keep the speech and the models here")
    parser.add_argument("--limit", type=int, default=2400, help="training sentences")
    parser.add_argument("--steps", type=int, default=1200)
    options = parser.parse_args()
    texts = options.test_sentences.read_text(encoding="utf-8-sig").splitlines()
    report = Report()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = options.directory or Path(temporary_directory)
        train_voices(options, directory)
        voices = [Voice.from_pretrained(directory / codec / "voice") for codec in CODECS]
    configure_process()
    rows = []
    for name, terms in measure_voices(voices, texts).items():
        spec = ".2f" if "MOS" in name else ".1f"
        row = {"": name}
        for codec, codec_terms in zip(CODECS, terms, strict=True):
            row[f"`{codec}`"] = format(bootstrap_ratio(codec_terms), spec).replace("+", "")
        rows.append(row | {"difference": format(bootstrap_ratio(compare_terms(*terms)), spec)})
    report.add_table("scores", rows)
    report.finish()


if __name__ == "__main__":
    main()
