"""`TrainingRows`: examples, voice prompts, packing, collation and batching."""

import re

import pytest
import torch
from helpers.attention import ATTENTION_IMPLEMENTATIONS, select_attention
from helpers.corpora import make_source
from helpers.lm_corpus import iterate_examples, make_speaker_corpus
from torch.utils.data import DataLoader

from rubato_sdk import Events, InputError, Vocabulary
from rubato_sdk.corpus import Corpus, tokenize
from rubato_sdk.corpus.settings import CorpusSettings
from rubato_sdk.corpus.store import CorpusStore
from rubato_sdk.lm import TrainingRows

EXAMPLE_PATTERN = re.compile(r"<s>(.*)text (\d+)( \[.* s\])?<\|speech:start\|>(.*)")


@pytest.fixture(scope="module")
def corpus(tiny_mimi, tmp_path_factory):
    return make_speaker_corpus(tmp_path_factory.mktemp("mimi"), f"mimi:{tiny_mimi}")


@pytest.fixture(scope="module")
def fixed_rate_corpus(tiny_mimi, tmp_path_factory):
    return make_speaker_corpus(tmp_path_factory.mktemp("fixed"), f"mimi-fixed:{tiny_mimi}")


@pytest.fixture(scope="module")
def warp_corpus(tiny_mimi, tmp_path_factory):
    return make_speaker_corpus(tmp_path_factory.mktemp("warp"), f"mimi-warp:{tiny_mimi}")


@pytest.fixture(
    ids=["mimi-warp", "mimi", "mimi-fixed"],
    params=[
        ("warp_corpus", "warp_model"),
        ("corpus", "extended_model"),
        ("fixed_rate_corpus", "fixed_rate_model"),
    ],
)
def corpus_and_prompter(request):
    corpus, (_, prompter) = map(request.getfixturevalue, request.param)
    return corpus, prompter


def write_corpus(directory, vocabulary, records, events):
    store = CorpusStore.create(str(directory), CorpusSettings(vocabulary, "uniform", "float32"))
    store.write_shard("0", 0, records, events)


def test_each_clip_is_one_complete_example_and_only_speech_has_labels(corpus_and_prompter):
    corpus, prompter = corpus_and_prompter
    vocabulary = prompter.vocabulary
    stored_corpus = Corpus(corpus, depth=2)
    dataset = TrainingRows(corpus, prompter, context=200, prompt_seconds=0.4, length_share=0.5)
    assert [len(sequence["input_ids"]) for sequence in dataset] == dataset.lengths.tolist()
    assert dataset.lengths.max() <= 200
    voice_event_count = round(0.4 * vocabulary.rate)
    clip_numbers = []
    length_prefix_count = 0
    for ids, labels in iterate_examples(dataset):
        match = EXAMPLE_PATTERN.fullmatch(prompter.text_tokenizer.decode(ids))
        voice_text, clip_number, length_prefix, speech_text = match.groups()
        row = stored_corpus.row(f"c{clip_number}")
        has_label = labels != -100
        assert speech_text == vocabulary.to_text(row.events) + "<|speech:end|>"
        assert prompter.text_tokenizer.decode(labels[has_label]) == speech_text
        assert torch.equal(labels[has_label], ids[has_label])
        voice = vocabulary.to_events(voice_text)
        if int(clip_number) < 15:
            assert voice in [
                other_row.events[:voice_event_count]
                for other_row in stored_corpus
                if other_row.id != row.id and other_row.columns["speaker"] == row.columns["speaker"]
            ]
        else:
            assert len(voice) == 0
        prompt = prompter(row.text, voice=voice, length=length_prefix and row.events.seconds)
        assert prompt["input_ids"][0].tolist() == ids[~has_label].tolist()
        clip_numbers.append(int(clip_number))
        length_prefix_count += bool(length_prefix)
    assert sorted(clip_numbers) == list(range(18))
    assert 3 < length_prefix_count < 15


def test_packing_uses_the_minimum_number_of_sequences(corpus, prompter):
    dataset = TrainingRows(corpus, prompter, context=200, prompt_seconds=0.4, length_share=0.5)
    assert len(dataset) <= dataset.lengths.sum() // 200 + 1


def test_stacked_layout_has_one_position_for_each_event(corpus_and_prompter):
    corpus, prompter = corpus_and_prompter
    tokens_per_event = {"mimi-warp": 3, "mimi": 3, "mimi-fixed": 2}[prompter.vocabulary.codec.name]
    sequence = TrainingRows(corpus, prompter, context=99, layout="stacked", pack=False)[0]
    ids = sequence["input_ids"]
    labels = sequence["labels"]
    (prompt_ids,) = prompter("text 0")["input_ids"]
    events = Corpus(corpus, depth=2)["c0"]
    assert ids[: len(prompt_ids)].T.tolist() == [prompt_ids.tolist()] * tokens_per_event
    assert prompter.vocabulary.to_events(ids[len(prompt_ids) - 1 :]) == events
    assert labels[-1].tolist() == [prompter.vocabulary.end_id] + [-100] * (tokens_per_event - 1)
    assert (labels != -100).sum() == tokens_per_event * len(events) + 1
    assert len(sequence["position_ids"]) == len(ids)


def test_repeated_identical_events_are_preserved(tiny_mimi, prompter, tmp_path):
    vocabulary = Vocabulary.from_pretrained(f"mimi:{tiny_mimi}", depth=2)
    events = Events([2] * 12, [[5, 5]] * 12, vocabulary.codec)
    write_corpus(tmp_path, vocabulary, [{"id": "a", "text": "aaa"}], [events])
    ((ids, labels),) = iterate_examples(TrainingRows(tmp_path, prompter, context=99))
    expected = prompter.vocabulary.to_ids(events[0]).tolist() * 12 + [prompter.vocabulary.end_id]
    assert ids[-len(expected) :].tolist() == labels[labels != -100].tolist() == expected


def test_clip_that_exceeds_the_context_is_reported_and_not_truncated(corpus, prompter):
    with pytest.warns(UserWarning, match="3 of 18 clips exceed context=50"):
        dataset = TrainingRows(corpus, prompter, context=50, prompt_seconds=9)
    assert dataset.too_long == ["c4", "c9", "c14"]
    assert dataset.lengths.max() <= 50
    assert [ids[-1] for ids, _ in iterate_examples(dataset)] == [prompter.vocabulary.end_id] * 15
    with pytest.raises(InputError, match="18 of 18"):
        TrainingRows(corpus, prompter, context=9)


def find_voice_sources(corpus, prompter, **options):
    """Return the number of the clip that supplies each clip's voice prompt, or None."""
    events = {int(row.id[1:]): row.events for row in Corpus(corpus, depth=2)}
    sources = {}
    dataset = TrainingRows(corpus, prompter, context=300, prompt_seconds=9, **options)
    for ids, _ in iterate_examples(dataset):
        match = EXAMPLE_PATTERN.fullmatch(prompter.text_tokenizer.decode(ids))
        voice = prompter.vocabulary.to_events(match[1])
        sources[int(match[2])] = next((key for key in events if events[key] == voice), None)
    return sources


@pytest.mark.parametrize("label", ["SPEAKER_00", "speaker_1", "Speaker A", "spk_0"])
def test_diarizer_label_without_a_recording_has_no_voice_prompt(
    tiny_mimi, prompter, tmp_path, label
):
    vocabulary = Vocabulary.from_pretrained(f"mimi:{tiny_mimi}", depth=2)
    speakers = [label, label, f"talk:{label}", f"talk:{label}", "1089", "1089"]
    records = [
        {"id": f"c{index}", "text": f"text {index}", "speaker": speaker}
        for index, speaker in enumerate(speakers)
    ]
    events = [Events([2], [[index, 0]], vocabulary.codec) for index in range(6)]
    write_corpus(tmp_path, vocabulary, records, events)
    with pytest.warns(UserWarning, match=r"2 of 6 clips have no voice prompt.*global_speakers"):
        sources = find_voice_sources(tmp_path, prompter)
    assert sources == {0: None, 1: None, 2: 3, 3: 2, 4: 5, 5: 4}
    assert find_voice_sources(tmp_path, prompter, global_speakers=True) == sources | {0: 1, 1: 0}


def test_diarizer_label_pairs_clips_within_its_recording(tiny_mimi, prompter, tmp_path):
    for first_index, count, recording in ((0, 2, "first"), (2, 2, "second"), (4, 1, "third")):
        make_source(
            tmp_path / "source", count, first_index, speaker="SPEAKER_00", recording_id=recording
        )
    tokenize(tmp_path / "source", tmp_path / "corpus", f"mimi:{tiny_mimi}")
    assert find_voice_sources(tmp_path / "corpus", prompter) == {0: 1, 1: 0, 2: 3, 3: 2, 4: None}


@pytest.mark.parametrize("batch_size", [1, 2, 99])
@pytest.mark.parametrize("attention", ATTENTION_IMPLEMENTATIONS)
@torch.no_grad()
def test_packed_examples_do_not_attend_to_each_other(
    corpus, model, prompter, monkeypatch, attention, batch_size
):
    dataset = TrainingRows(corpus, prompter, context=300)
    expected = sum(
        model(ids[None], labels=labels[None]).loss.item() * (labels != -100).sum().item()
        for ids, labels in iterate_examples(dataset)
    )
    select_attention(monkeypatch, model, attention)
    actual = sum(
        model(**batch).loss.item() * (batch["labels"] != -100).sum().item()
        for batch in DataLoader(dataset, batch_size=batch_size, collate_fn=dataset.collate)
    )
    assert actual == pytest.approx(expected, rel=1e-5)


def test_unpacked_batch_has_no_flash_attention_arguments(corpus, prompter):
    dataset = TrainingRows(corpus, prompter, context=300, pack=False)
    batch = dataset.collate([dataset[0], dataset[1]])
    assert batch.keys() == {"input_ids", "labels", "position_ids", "use_cache"}


@pytest.mark.parametrize("world_size", [1, 3, 50])
def test_batches_respect_the_token_limit_and_cover_every_sequence(corpus, prompter, world_size):
    dataset = TrainingRows(corpus, prompter, context=99, pack=False)
    batches_by_rank = [
        dataset.batches(150, rank=rank, world_size=world_size) for rank in range(world_size)
    ]
    assert len(set(map(len, batches_by_rank))) == 1
    unique_batches = {tuple(batch) for batches in batches_by_rank for batch in batches}
    assert sorted(index for batch in unique_batches for index in batch) == list(range(18))
    assert dataset.batches(150, epoch=1) != dataset.batches(150)
    loader = DataLoader(
        dataset,
        batch_sampler=batches_by_rank[0],
        collate_fn=dataset.collate,
        num_workers=1 if world_size == 3 else 0,
    )
    assert all(batch["input_ids"].numel() <= 150 for batch in loader)
