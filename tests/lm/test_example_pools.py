"""The kinds of example that consist of clips, in both layouts, from several corpora and views."""

import pickle

import pytest
from helpers.lm_corpus import (
    format_examples,
    format_ids,
    iterate_examples,
    make_numbered_events,
    write_numbered_corpus,
)

from rubato_sdk import InputError
from rubato_sdk.corpus import Corpus
from rubato_sdk.lm import CorpusView, TrainingRows
from rubato_sdk.lm.prompt_format import KINDS


@pytest.fixture
def corpus(chat_prompter, tmp_path):
    records = [
        {"speaker": "anna", "conversation_id": "x", "snr": 30},
        {"speaker": "ben", "conversation_id": "x", "snr": 10, "event_count": 9},
        {"speaker": "anna", "conversation_id": "x", "snr": 30},
    ]
    return write_numbered_corpus(tmp_path / "corpus", chat_prompter.vocabulary, records)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("tts", [(f"<s>t{n}{{({n})}}", f"({n})}}") for n in range(3)]),
        ("transcription", [(f"<s>{{({n})}}t{n}</s>", f"t{n}</s>") for n in range(3)]),
        ("continuation", [(f"<s>{{({n})}}", f"({n})}}") for n in range(3)]),
        ("voice_transcript", [("<s>t0{(0)}t2{(2)}", "(2)}"), ("<s>t2{(2)}t0{(0)}", "(0)}")]),
    ],
)
def test_each_kind_has_its_format_and_labels(corpus, chat_prompter, kind, expected):
    dataset = TrainingRows(corpus, chat_prompter, context=99, kinds=kind)
    assert format_examples(dataset, chat_prompter) == expected
    assert dataset.example_counts == {kind: len(expected)}


def test_stacked_examples_of_every_kind_equal_the_flat_ones(corpus, chat_prompter):
    vocabulary = chat_prompter.vocabulary
    messages = [{"role": "assistant", "content": [make_numbered_events(vocabulary, 5), "<laugh>"]}]
    options = {"kinds": KINDS, "conversations": [messages], "prompt_seconds": 0.1, "pack": False}
    flat, stacked = (
        TrainingRows(corpus, chat_prompter, context=99, length_share=0.5, layout=layout, **options)
        for layout in ("flat", "stacked")
    )
    assert len(flat) == len(stacked) == 13
    for dataset in (flat, stacked):
        assert [len(sequence["input_ids"]) for sequence in dataset] == dataset.lengths.tolist()
    for (ids, labels), steps in zip(iterate_examples(flat), iterate_examples(stacked), strict=True):
        position = 0
        for step_ids, step_labels in zip(*(tensor.tolist() for tensor in steps), strict=True):
            count = 3 if vocabulary.is_event_id(step_ids[0]) else 1
            assert step_ids == ids[position : position + count].tolist() * (3 // count)
            assert step_labels == labels[position : position + count].tolist() + [-100] * (
                3 - count
            )
            position += count
        assert position == len(ids)


def test_clip_without_text_is_used_only_for_continuation(chat_prompter, tmp_path):
    write_numbered_corpus(tmp_path, chat_prompter.vocabulary, [{}, {"text": None}, {"text": " "}])
    kinds = ["tts", "transcription", "continuation"]
    dataset = TrainingRows(tmp_path, chat_prompter, context=99, kinds=kinds)
    assert dataset.example_counts == {"tts": 1, "transcription": 1, "continuation": 3}


def test_transcript_white_space_is_the_same_in_training_and_generation(chat_prompter, tmp_path):
    text = " Hi\nthere. "
    write_numbered_corpus(tmp_path, chat_prompter.vocabulary, [{"text": text}])
    dataset = TrainingRows(tmp_path, chat_prompter, context=99)
    assert format_examples(dataset, chat_prompter) == [("<s>Hi there.{(0)}", "(0)}")]
    assert format_ids(chat_prompter, chat_prompter(text)["input_ids"][0]) == "<s>Hi there.{"


@pytest.mark.parametrize(("clip_count", "expected_count"), [(2, 1), (10, 8)])
def test_prompt_share_omits_the_other_voice_prompts(
    chat_prompter, tmp_path, clip_count, expected_count
):
    write_numbered_corpus(tmp_path, chat_prompter.vocabulary, [{"speaker": "anna"}] * clip_count)
    dataset = TrainingRows(tmp_path, chat_prompter, context=99, prompt_seconds=1, prompt_share=0.8)
    texts = [text for text, _ in format_examples(dataset, chat_prompter)]
    assert sum(text.startswith("<s>(") for text in texts) == expected_count
    assert sum(text.startswith("<s>t") for text in texts) == clip_count - expected_count
    assert [len(sequence["input_ids"]) for sequence in dataset] == dataset.lengths.tolist()


def test_views_select_and_repeat_the_rows_of_several_corpora(corpus, chat_prompter, tmp_path):
    other = write_numbered_corpus(tmp_path / "other", chat_prompter.vocabulary, [{}, {}], first=7)
    views = [
        CorpusView(corpus, lambda row: row.id != "c0", where="snr>=20", repeat=2),
        Corpus(other),
        CorpusView(corpus, speakers="ben"),
    ]
    dataset = pickle.loads(pickle.dumps(TrainingRows(views, chat_prompter, context=99)))
    labels = [label for _, label in format_examples(dataset, chat_prompter)]
    assert labels == ["(1)}", "(2)}", "(2)}", "(7)}", "(8)}"]


def test_excluded_clip_is_never_a_voice_prompt(corpus, chat_prompter):
    view = CorpusView(corpus, exclude_ids="c2")
    with pytest.warns(UserWarning, match="no example has a voice prompt"):
        dataset = TrainingRows(view, chat_prompter, context=99, prompt_seconds=1)
    assert "(2)" not in str(format_examples(dataset, chat_prompter))


def test_view_rejects_a_value_that_matches_no_row(corpus, chat_prompter):
    with pytest.raises(InputError, match="no row with the speaker 'ana'"):
        TrainingRows(CorpusView(corpus, speakers="ana"), chat_prompter, context=99)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kinds": "asr"}, "a kind must be one of tts, .* not 'asr'"),
        ({"kinds": {"tts": 0}}, "a weight above 0"),
        ({"kinds": {"tts": -1}}, "the weight of tts must be"),
        ({"kinds": {"tts": 1e-9, "dialogue": 1}}, "the limit is 100,000,000"),
        ({"kinds": "tts", "conversations": []}, "would be unused"),
        ({"conversations": []}, "there is no dialogue example"),
        ({"kinds": "voice_transcript", "context": 15}, "2 of 3 clips exceed context=15"),
    ],
)
def test_invalid_kinds_are_rejected(corpus, chat_prompter, options, message):
    with pytest.raises(InputError, match=message):
        TrainingRows(corpus, chat_prompter, **{"context": 99} | options)
