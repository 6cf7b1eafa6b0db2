"""SmolLM2-135M learns real utterances, and reproduces them in a new process.

`RUBATO_BASE_MODEL` selects another base model.
"""

import json
import os
import re
import shutil
from itertools import islice
from operator import attrgetter
from pathlib import Path

import pytest
import soundfile
from helpers.support import run_python
from typer.testing import CliRunner

from rubato_sdk import Detokenizer, Tokenizer
from rubato_sdk.cli import app
from rubato_sdk.corpus import Corpus, read_source, tokenize
from rubato_sdk.evaluation.asr import SpeechRecognizer
from rubato_sdk.evaluation.text_metrics import count_transcript_errors
from rubato_sdk.runtime.device import Runtime

pytestmark = pytest.mark.acceptance

BASE_MODEL = os.environ.get("RUBATO_BASE_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
CLIP_COUNT = 3
SPEAK_PROGRAM = """
import soundfile
from rubato_sdk.tts import Voice

voice = Voice.from_pretrained({directory!r}, dtype="float32")
for index, text in enumerate({texts!r}):
    soundfile.write(f"{directory}/{{index}}.wav", voice.speak(text, sample_rate=16_000), 16_000)
"""
CHAT_PROGRAM = """
import json
import soundfile
from rubato_sdk import Detokenizer
from rubato_sdk.corpus import Corpus
from rubato_sdk.lm import Prompter, generate_reply, load_language_model, transcribe

model = load_language_model({directory!r})
prompter = Prompter.from_pretrained({directory!r})
detokenizer = Detokenizer.from_pretrained({directory!r})
clips = [Corpus({corpus!r})[clip_id] for clip_id in {clip_ids!r}]
messages = []
for index, content in enumerate([clips[0], "What comes next?"]):
    messages.append(dict(role="user", content=content))
    reply = generate_reply(model, prompter, messages, temperature=0, max_seconds=3)
    messages.append(reply.message)
    audio = detokenizer.decode(reply.speech, sample_rate=16_000)
    soundfile.write(f"{directory}/{{index}}.wav", audio, 16_000)
    print(json.dumps(reply.text))
for clip in clips:
    print(json.dumps(transcribe(model, prompter, clip)))
"""


@pytest.fixture(scope="module")
def corpus(speech, recognizer, tmp_path_factory):
    """The shortest plain sentences that the recognizer reads in the codec's own reconstruction."""
    tokenizer = Tokenizer.from_pretrained("mimi-warp")
    detokenizer = Detokenizer.from_pretrained("mimi-warp")

    def is_suitable(clip):
        text = clip.columns["text"] or ""
        if not re.fullmatch(r"(\w+ ){3,}\w+\.", text):
            return False
        audio = detokenizer.decode(tokenizer.encode(clip.path), sample_rate=16_000)
        (transcript,) = recognizer.transcribe([audio], "en")
        return count_transcript_errors(text, transcript, "en")[0] == 0

    clips = sorted(read_source(speech / "train"), key=attrgetter("duration"))
    recordings = tmp_path_factory.mktemp("recordings")
    for clip in islice(filter(is_suitable, clips), CLIP_COUNT):
        Path(shutil.copy(clip.path, recordings)).with_suffix(".txt").write_text(
            clip.columns["text"]
        )
    directory = tmp_path_factory.mktemp("tokens")
    tokenize(recordings, directory, "mimi-warp")
    assert len(Corpus(directory)) == CLIP_COUNT
    return directory


@pytest.fixture(scope="module")
def recognizer():
    return SpeechRecognizer(Runtime.choose(None, None))


def train_model(corpus, directory, *flags):
    arguments = ["train", "lm", BASE_MODEL, corpus, directory, "--sample-seconds=0", *flags]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def assert_words_are_spoken(recognizer, directory, texts):
    clips = [
        soundfile.read(directory / f"{index}.wav", dtype="float32")[0]
        for index in range(len(texts))
    ]
    transcripts = recognizer.transcribe(clips, "en")
    error_counts = [
        count_transcript_errors(text, transcript, "en")[0]
        for text, transcript in zip(texts, transcripts, strict=True)
    ]
    assert error_counts == [0] * len(texts), transcripts


@pytest.mark.parametrize(
    "flags",
    [
        ["--lora"],
        ["--layout=stacked"],
        ["--steps=65", "--learning-rate=1e-3", "--length-share=0"],
    ],
    ids=["lora", "stacked", "full"],
)
def test_model_learns_utterances(corpus, recognizer, tmp_path, flags):
    train_model(corpus, tmp_path, "--keep-checkpoints=0", *flags)
    texts = [row.text for row in Corpus(corpus)]
    run_python(SPEAK_PROGRAM.format(directory=str(tmp_path), texts=texts))
    assert_words_are_spoken(recognizer, tmp_path, texts)


def test_model_learns_a_dialogue_and_transcriptions(corpus, recognizer, tmp_path):
    clip_ids = [row.id for row in Corpus(corpus)]
    texts = [row.text for row in Corpus(corpus)]
    clips = [{"type": "audio", "id": clip_id} for clip_id in clip_ids]
    messages = [
        {"role": "user", "content": [clips[0]]},
        {"role": "assistant", "content": [texts[1], clips[1]]},
        {"role": "user", "content": "What comes next?"},
        {"role": "assistant", "content": [texts[2], clips[2]]},
    ]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": messages}))
    directory = tmp_path / "lm"
    flags = ["--layout=stacked", "--lora", "--steps=50", "--kind=transcription", "--kind=dialogue"]
    train_model(corpus, directory, *flags, "--conversations", tmp_path / "chat.jsonl")
    program = CHAT_PROGRAM.format(directory=str(directory), corpus=str(corpus), clip_ids=clip_ids)
    assert list(map(json.loads, run_python(program).splitlines())) == [*texts[1:], *texts]
    assert_words_are_spoken(recognizer, directory, texts[1:])
