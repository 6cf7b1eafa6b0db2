"""Measures a voice's word error rate, at natural and requested lengths, against Piper's.

python benchmarks/voice_quality.py SENTENCES.txt
"""

import argparse
from pathlib import Path

import numpy as np
from common import Report

from rubato_sdk import Events, Tokenizer
from rubato_sdk.arrays import Samples
from rubato_sdk.evaluation.asr import SpeechRecognizer
from rubato_sdk.evaluation.text_metrics import count_transcript_errors
from rubato_sdk.lm import timing_report
from rubato_sdk.lm.duration_constraints import compute_exact_frame_count
from rubato_sdk.runtime.device import Runtime
from rubato_sdk.training.tts.piper import Piper
from rubato_sdk.tts import Voice


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", type=Path)
    parser.add_argument("--voice", help="a voice for the mimi codec (default: the bundled voice)")
    parser.add_argument(
        "--dtype", default="auto", help="the decoder's (default: auto, as in speak)"
    )
    arguments = parser.parse_args()
    report = Report()
    texts = arguments.sentences.read_text(encoding="utf-8-sig").splitlines()
    voice = Voice.from_pretrained(arguments.voice, dtype=arguments.dtype)
    vocabulary = voice.detokenizer.vocabulary
    recognizer = SpeechRecognizer(Runtime.choose(None, None))

    def measure_wer(utterances: list[Events]) -> float:
        return measure_audio_wer(voice.detokenizer.decode_batch(utterances, sample_rate=16_000))

    def measure_audio_wer(clips: list[Samples]) -> float:
        hypotheses = recognizer.transcribe_with_whisper(clips, "en")
        counts = [
            count_transcript_errors(text, hypothesis, "en")
            for text, hypothesis in zip(texts, hypotheses, strict=True)
        ]
        error_count, word_count = np.sum(counts, 0)
        return 100 * error_count / word_count

    def report_timing(label: str, utterances: list[Events]) -> None:
        _, *lines = str(timing_report(utterances, vocabulary)).splitlines()
        report.add_row(f"timing, {label}", "; ".join(lines))

    natural_utterances = [Events.join(voice.events(text)) for text in texts]
    natural_wer = measure_wer(natural_utterances)
    report.check_below("WER, natural length", natural_wer, 15, "%")
    report_timing("natural length", natural_utterances)

    timed_utterances = []
    mismatch_count = 0
    for stretch in (0.85, 1, 1.15):
        utterances = []
        for text, natural_events in zip(texts, natural_utterances, strict=True):
            seconds = stretch * natural_events.seconds
            utterances.append(Events.join(voice.events(text, seconds=seconds)))
            mismatch_count += utterances[-1].frames != compute_exact_frame_count(
                vocabulary, seconds
            )
        label = f"WER, {stretch:g} times the length"
        report.check_below(label, measure_wer(utterances), natural_wer + 5, "%")
        timed_utterances += utterances
    label = "sentences that do not end on the requested frame"
    report.check_below(label, mismatch_count, 1, f"of {len(timed_utterances)}")
    report_timing("requested lengths", timed_utterances)

    for speed in (0.5, 1.5):
        clips = [voice.speak(text, speed=speed, sample_rate=16_000) for text in texts]
        report.add_row(f"WER, speed {speed:g}", f"{measure_audio_wer(clips):.2f} %")

    piper = Piper()
    tokenizer = Tokenizer.from_pretrained("mimi")
    piper_utterances = [
        tokenizer.encode(piper.synthesize_speech(text), piper.sample_rate) for text in texts
    ]
    report.add_row("WER, Piper through the codec", f"{measure_wer(piper_utterances):.2f} %")
    report.finish()


if __name__ == "__main__":
    main()
