"""Dialogue examples from corpora and from message lists."""

import json
import re

import numpy as np
import pytest
import soundfile
from helpers.lm_corpus import format_examples, make_numbered_events, write_numbered_corpus
from helpers.support import make_speech

from rubato_sdk import InputError
from rubato_sdk.corpus import tokenize
from rubato_sdk.lm import CorpusView, TrainingRows


def list_dialogues(corpus, prompter, context=200):
    """Return each example as its turns' clip numbers, such as `0|1 2`."""
    dataset = TrainingRows(corpus, prompter, context=context, kinds="dialogue")
    assert [len(sequence["input_ids"]) for sequence in dataset] == dataset.lengths.tolist()
    return [
        "|".join(" ".join(re.findall(r"\((\d+)\)", turn)) for turn in ids.split(";"))
        for ids, _ in format_examples(dataset, prompter)
    ]


def make_turn_records(speakers, **columns):
    return [{"speaker": speaker, "dialogue_id": "x"} | columns for speaker in speakers]


def test_only_the_assistant_turns_and_their_end_are_labelled(chat_prompter, tmp_path):
    write_numbered_corpus(tmp_path, chat_prompter.vocabulary, make_turn_records("ABBAB"))
    dataset = TrainingRows(tmp_path, chat_prompter, context=200, kinds="dialogue")
    assert format_examples(dataset, chat_prompter) == [
        (
            "<s><turn>user:{(0)}</turn>;<turn>assistant:t1{(1)}t2{(2)}</turn>;"
            "<turn>user:{(3)}</turn>;<turn>assistant:t4{(4)}</turn>",
            "t1{(1)}t2{(2)}</turn>t4{(4)}</turn>",
        )
    ]


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        (make_turn_records("ABABA"), ["0|1|2|3"]),
        (make_turn_records("ABACAC"), ["0|1", "2|3|4|5"]),
        (make_turn_records(["A", None, "B", "A"]), ["2|3"]),
        (make_turn_records(["assistant", "user", "assistant"]), ["1|2"]),
        ([{"role": role, "call_id": 1} for role in ("assistant", "user", "assistant")], ["1|2"]),
        (make_turn_records("A") + make_turn_records("BA", dialogue_id="y"), ["1|2"]),
        (
            [make_turn_records(s, turn=t)[0] for s, t in (("B", "10"), ("A", "9"), ("B", "11"))],
            ["1|0 2"],
        ),
        (
            [
                make_turn_records(s, offset=t)[0]
                for s, t in (("B", 2), ("A", 0), ("B", 40), ("A", 42))
            ],
            ["1|0", "2|3"],
        ),
        ([make_turn_records(s, start=t)[0] for s, t in (("B", 900), ("A", 0))], ["1|0"]),
    ],
    ids=[
        "odd",
        "third-party",
        "no-speaker",
        "speaker-role",
        "role",
        "two",
        "turn-order",
        "gap",
        "milliseconds",
    ],
)
def test_turns_follow_the_columns(chat_prompter, tmp_path, records, expected):
    write_numbered_corpus(tmp_path, chat_prompter.vocabulary, records)
    assert list_dialogues(tmp_path, chat_prompter) == expected


def test_excluded_clip_interrupts_its_conversation(chat_prompter, tmp_path):
    write_numbered_corpus(tmp_path, chat_prompter.vocabulary, make_turn_records("ABABA"))
    assert list_dialogues(CorpusView(tmp_path, exclude_ids="c2"), chat_prompter) == ["0|1", "3|4"]


def test_long_conversation_is_split_between_exchanges(chat_prompter, tmp_path):
    records = make_turn_records("AB" * 5)
    records[7]["event_count"] = 30
    write_numbered_corpus(tmp_path, chat_prompter.vocabulary, records)
    with pytest.warns(UserWarning, match="2 of 10 clips exceed context=90.*'c6'"):
        assert list_dialogues(tmp_path, chat_prompter, 90) == ["0|1|2|3", "4|5", "8|9"]


def test_corpus_without_conversations_is_rejected(chat_prompter, tmp_path):
    write_numbered_corpus(tmp_path, chat_prompter.vocabulary, [{"speaker": "A"}, {"speaker": "B"}])
    with pytest.raises(InputError, match=r"no dialogue example.*conversation_id"):
        list_dialogues(tmp_path, chat_prompter)


def write_source(directory, source_format):
    """Write two recordings, each with the turns `NAME0` to `NAME3` by two alternating parties."""
    directory.mkdir()
    turns = [(name, index) for index in (2, 0, 3, 1) for name in "xy"]
    for name in "xy":
        audio = np.stack([make_speech(2, 8000, seed) for seed in (0, 1)], 1)
        soundfile.write(directory / f"{name}.wav", audio, 8000)
    if source_format == "subtitles":
        for name in "xy":
            cues = [
                f"00:0{i / 2:.3f} --> 00:0{i / 2 + 0.4:.3f}\n<v {'AB'[i % 2]}nn>{name}{i}\n"
                for i in range(4)
            ]
            (directory / f"{name}.vtt").write_text("\n".join(["WEBVTT\n", *cues]))
    elif source_format == "kaldi":
        tables = {
            "wav.scp": [f"{name} {directory / name}.wav" for name in "xy"],
            "segments": [f"u{n}{i} {n} {i / 2} {i / 2 + 0.4}" for n, i in turns],
            "text": [f"u{n}{i} {n}{i}" for n, i in turns],
            "utt2spk": [f"u{n}{i} {1001 + i % 2}" for n, i in turns],
        }
        for file_name, lines in tables.items():
            (directory / file_name).write_text("\n".join(lines))
    else:
        lines = []
        for name, index in turns:
            record = {"audio": f"{name}.wav", "text": f"{name}{index}"}
            record |= {"start": index / 2, "end": index / 2 + 0.4}
            if source_format == "channels":
                record["channel"] = "AB"[index % 2]
            else:
                record |= {"speaker": f"SPEAKER_0{index % 2}", "id": record["text"]}
            lines.append(json.dumps(record))
        (directory / "manifest.jsonl").write_text("\n".join(lines))


@pytest.mark.parametrize("source_format", ["subtitles", "diarized", "channels", "kaldi"])
def test_tokenized_recordings_become_dialogues(tiny_mimi, chat_prompter, tmp_path, source_format):
    write_source(tmp_path / "source", source_format)
    tokenize(tmp_path / "source", tmp_path / "corpus", f"mimi:{tiny_mimi}", depth=2)
    dataset = TrainingRows(tmp_path / "corpus", chat_prompter, context=999, kinds="dialogue")
    examples = format_examples(dataset, chat_prompter)
    assert sorted(re.findall(r"(\w*)\{", ids) for ids, _ in examples) == [
        ["", f"{name}1", "", f"{name}3"] for name in "xy"
    ]


def test_message_lists_mix_text_speech_and_corpus_clips(chat_prompter, tmp_path):
    write_numbered_corpus(tmp_path, chat_prompter.vocabulary, [{}])
    speech = make_numbered_events(chat_prompter.vocabulary, 5)
    messages = [
        {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": [{"type": "audio", "id": "c0"}]},
        {
            "role": "assistant",
            "content": [speech, "Ha <laugh>", {"type": "audio", "audio": speech}],
        },
        {"role": "user", "content": "Unanswered"},
    ]
    too_long = [{"role": "assistant", "content": "a" * 200}]
    with pytest.warns(UserWarning, match="1 of 2 conversations exceed"):
        dataset = TrainingRows(
            tmp_path, chat_prompter, context=200, conversations=[{"messages": messages}, too_long]
        )
    assert dataset.too_long == ["conversations[1]"]
    assert format_examples(dataset, chat_prompter) == [
        (
            "<s><turn>system:Be brief.</turn>;<turn>user:{(0)}</turn>;"
            "<turn>assistant:{(5)}Ha <laugh>{(5)}</turn>",
            "{(5)}Ha <laugh>{(5)}</turn>",
        ),
        ("<s>t0{(0)}", "(0)}"),
    ]


@pytest.mark.parametrize(
    ("conversation", "message"),
    [
        ("Hello", "must be a non-empty list"),
        ([{"role": "user", "content": "a"}], "no message has the role assistant"),
        ([{"role": "user</turn>", "content": "a"}], "whose role is one of"),
        ([{"role": "assistant", "content": ""}], "has no content"),
        ([{"role": "assistant", "content": np.zeros(9)}], "must be a text, the Events"),
        ([{"role": "assistant", "content": {"type": "audio", "id": "x"}}], "the id 'x'"),
    ],
)
def test_invalid_conversation_is_named(chat_prompter, conversation, message):
    with pytest.raises(InputError, match=rf"conversations\[0\]: .*{message}"):
        TrainingRows(None, chat_prompter, context=99, conversations=[conversation])
