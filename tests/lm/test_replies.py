"""Generation that alternates text and speech, transcription and continuation."""

import threading

import pytest
import torch
from helpers.lm_corpus import make_numbered_events, write_numbered_corpus
from helpers.small_lm import make_chat_model

from rubato_sdk import Events, InputError
from rubato_sdk.errors import TruncationError
from rubato_sdk.lm import (
    Prompter,
    TrainingRows,
    continue_speech,
    generate_reply,
    stream_reply,
    transcribe,
)
from rubato_sdk.lm.stacked_model import StackedModel

QUESTION = [{"role": "user", "content": "Hi"}]


def make_model(codec, layout, **options):
    model, prompter = make_chat_model(codec, **options)
    return model if layout == "flat" else StackedModel(model, prompter.vocabulary).eval(), prompter


@pytest.fixture(scope="module", params=["flat", "stacked"])
def chat_model(request, tiny_mimi):
    return make_model(f"mimi:{tiny_mimi}", request.param, max_position_embeddings=128)


def prefer_parts(prompter, parts, end_token="</turn>"):
    """Return options that make a model prefer the ids of `parts`, and then `end_token`."""
    end_id = prompter.text_tokenizer.convert_tokens_to_ids(end_token)
    ids = iter([*prompter.encode_parts(parts).tolist(), end_id])

    def raise_score(_, scores):
        scores[:, next(ids, end_id)] = 1e3
        return scores

    return {"logits_processor": [raise_score]}


def test_reply_alternates_text_and_speech_and_streams_them(chat_model):
    model, prompter = chat_model
    first, second = (make_numbered_events(prompter.vocabulary, number) for number in (1, 2))
    parts = ("é<laugh>", first, "b", second)
    *pieces, reply = stream_reply(model, prompter, QUESTION, **prefer_parts(prompter, parts))
    assert pieces == ["é", "<laugh>", first[0], first[1], "b", second[0], second[1]]
    assert (reply.parts, reply.is_truncated) == (parts, False)
    assert (reply.text, reply.speech) == ("é<laugh> b", first + second)
    assert reply.message == {"role": "assistant", "content": list(parts)}


@pytest.mark.parametrize(
    ("limit", "message", "kept_event_count"),
    [
        ({"max_seconds": 1}, "max_seconds=1", 3),
        ({"max_text_tokens": 2}, "max_text_tokens=2", 2),
    ],
)
def test_limit_on_the_whole_reply_is_reported(chat_model, limit, message, kept_event_count):
    model, prompter = chat_model
    speech = make_numbered_events(prompter.vocabulary, 1)
    parts = ["ab", speech, "c", speech]
    with pytest.raises(TruncationError, match=message):
        list(stream_reply(model, prompter, QUESTION, **limit, **prefer_parts(prompter, parts)))
    reply = generate_reply(
        model, prompter, QUESTION, **limit, **prefer_parts(prompter, parts), allow_cut=True
    )
    assert reply.is_truncated
    assert reply.speech == (speech + speech)[:kept_event_count]


def test_reply_that_ends_exactly_at_its_limits_is_complete(chat_model):
    model, prompter = chat_model
    parts = ("ab", make_numbered_events(prompter.vocabulary, 1))
    options = prefer_parts(prompter, parts) | {"max_seconds": 0.64, "max_text_tokens": 2}
    assert generate_reply(model, prompter, QUESTION, **options).parts == parts


def test_context_is_reported(chat_model):
    model, prompter = chat_model
    with pytest.raises(TruncationError, match="the model's context"):
        generate_reply(model, prompter, QUESTION, **prefer_parts(prompter, ["a" * 200]))
    with pytest.raises(InputError, match=r"prompt length .* exceeds"):
        generate_reply(model, prompter, [{"role": "user", "content": "a" * 200}])


def test_truncated_transcript_and_continuation_are_reported(chat_model):
    model, prompter = chat_model
    speech = make_numbered_events(prompter.vocabulary, 1)
    with pytest.raises(TruncationError, match="transcript reached max_text_tokens=2"):
        transcribe(model, prompter, speech, max_text_tokens=2, **prefer_parts(prompter, ["abc"]))
    with pytest.raises(TruncationError, match=r"speech reached max_seconds=0\.08"):
        continue_speech(model, prompter, speech, max_seconds=0.08, temperature=0)


@pytest.mark.parametrize(("modality", "part_type"), [("text", str), ("speech", Events)])
def test_random_model_gives_only_the_modality_and_no_control_token(chat_model, modality, part_type):
    model, prompter = chat_model
    torch.manual_seed(0)
    options = prefer_parts(prompter, ["a"], "<turn>") | {"max_seconds": 9, "max_text_tokens": 20}
    reply = generate_reply(model, prompter, QUESTION, modality=modality, allow_cut=True, **options)
    assert set(map(type, reply.parts)) == {part_type}
    assert "<turn>" not in reply.text


def test_closing_the_stream_stops_generation(chat_model):
    thread_count = threading.active_count()
    pieces = stream_reply(*chat_model, QUESTION)
    next(pieces)
    pieces.close()
    assert threading.active_count() == thread_count


@pytest.mark.slow
@pytest.mark.parametrize(("codec", "layout"), [("mimi-fixed", "flat"), ("mimi", "stacked")])
def test_trained_model_reproduces_its_examples(tiny_mimi, tmp_path, codec, layout):
    model, prompter = make_model(
        f"{codec}:{tiny_mimi}", layout, hidden_size=48, num_hidden_layers=2
    )
    clips = [make_numbered_events(prompter.vocabulary, number, 3) for number in range(4)]
    records = [{"speaker": speaker, "call_id": 1, "event_count": 3} for speaker in "ABAB"]
    write_numbered_corpus(tmp_path, prompter.vocabulary, records)
    kinds = ["transcription", "continuation", "dialogue"]
    rows = TrainingRows(tmp_path, prompter, context=200, kinds=kinds, layout=layout)
    batch = rows.collate(list(rows))
    optimizer = torch.optim.Adam(model.parameters(), 4e-3)
    for _ in range(300):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    prompter = Prompter(prompter.text_tokenizer, prompter.vocabulary)
    assert [transcribe(model, prompter, clip) for clip in clips] == ["t0", "t1", "t2", "t3"]
    assert continue_speech(model, prompter, clips[2][:1], temperature=0) == clips[2][1:]
    messages = []
    for number in (1, 3):
        messages.append({"role": "user", "content": clips[number - 1]})
        reply = generate_reply(model, prompter, messages, temperature=0)
        assert reply.parts == (f"t{number}", clips[number])
        messages.append(reply.message)
