"""A speaker label pairs only the clips that are known to be one person's."""

import re

import pytest
from helpers.lm_corpus import format_examples, write_numbered_corpus

from rubato_sdk.corpus import merge_corpora
from rubato_sdk.lm import TrainingRows

pytestmark = pytest.mark.filterwarnings("ignore:.*voice prompt")
LOCAL_LABELS = ["SPEAKER_00", "spk2", "A", "0", "1.0", "S01", "Host", "agent", "Guest 2", "ch_1"]


def find_pairs(corpora, prompter, **options):
    """Return the number of each voice prompt's clip, by the number of its example's clip."""
    dataset = TrainingRows(corpora, prompter, context=99, prompt_seconds=1, **options)
    matches = (
        re.match(r"<s>\((\d+)\)t(\d+)", ids) for ids, _ in format_examples(dataset, prompter)
    )
    return {int(match[2]): int(match[1]) for match in matches if match}


@pytest.mark.parametrize("label", LOCAL_LABELS)
def test_local_label_pairs_only_within_a_recording(chat_prompter, tmp_path, label):
    records = [
        {"id": "one.wav@0.0+1.5"},
        {"id": "one.wav@2.0+1.0"},
        {"id": "two.wav@0.0+1.5"},
        {"Conversation_ID": 7},
        {"Conversation_ID": 7},
        {},
        {},
    ]
    records = [record | {"speaker": label} for record in records]
    write_numbered_corpus(tmp_path, chat_prompter.vocabulary, records)
    assert find_pairs(tmp_path, chat_prompter) == {0: 1, 1: 0, 3: 4, 4: 3}
    assert len(find_pairs(tmp_path, chat_prompter, global_speakers=True)) == 7


@pytest.mark.parametrize("label", ["unknown", "UNKNOWN", "N/A", "-1", "talk.wav:SPEAKER_UNKNOWN"])
def test_unknown_speaker_is_never_paired(chat_prompter, tmp_path, label):
    records = [{"speaker": label, "recording_id": "x"}] * 2
    write_numbered_corpus(tmp_path, chat_prompter.vocabulary, records)
    assert find_pairs(tmp_path, chat_prompter, global_speakers=True) == {}


def test_short_number_is_global_beside_longer_numbers(chat_prompter, tmp_path):
    records = [{"speaker": speaker} for speaker in ("19", "19", "1089")]
    write_numbered_corpus(tmp_path, chat_prompter.vocabulary, records)
    assert find_pairs(tmp_path, chat_prompter) == {0: 1, 1: 0}


@pytest.mark.parametrize("label", ["anna", "1089", "talk.wav:SPEAKER_00"])
def test_label_is_local_to_its_corpus_and_source(chat_prompter, tmp_path, label):
    corpora = [
        write_numbered_corpus(
            tmp_path / name,
            chat_prompter.vocabulary,
            [{"speaker": label, "origin": name}] * 2,
            first,
        )
        for name, first in (("first", 0), ("second", 2))
    ]
    merge_corpora(corpora, tmp_path / "merged")
    expected = {0: 1, 1: 0, 2: 3, 3: 2}
    assert find_pairs(corpora, chat_prompter, global_speakers=True) == expected
    assert find_pairs(tmp_path / "merged", chat_prompter) == expected


def test_prefix_from_a_merge_does_not_make_a_diarizer_label_global(chat_prompter, tmp_path):
    records = [{"speaker": "SPEAKER_00"}] * 2
    corpora = [
        write_numbered_corpus(tmp_path / name, chat_prompter.vocabulary, records) for name in "ab"
    ]
    merge_corpora(corpora, tmp_path / "merged", prefix_ids=True)
    assert find_pairs(tmp_path / "merged", chat_prompter) == {}
