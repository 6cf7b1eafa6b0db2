"""A saved tokenizer records its training examples, and its prompter builds only such prompts."""

import json

import pytest
from helpers.lm_corpus import format_ids, make_numbered_events, write_numbered_corpus

from rubato_sdk import InputError
from rubato_sdk.lm import Prompter, TrainingRows
from rubato_sdk.lm.prompt_format import PromptFormat, validate_tags


@pytest.fixture
def reload_prompter(chat_prompter, tmp_path):
    """A function that builds rows with each set of options, and saves and loads the prompter."""
    records = [{"speaker": "anna", "event_count": 5}] * 2
    corpus = write_numbered_corpus(tmp_path / "corpus", chat_prompter.vocabulary, records)

    def build_and_reload(*all_options):
        for options in all_options:
            TrainingRows(corpus, chat_prompter, context=99, **options)
        chat_prompter.text_tokenizer.save_pretrained(tmp_path)
        chat_prompter.vocabulary.save(tmp_path)
        return Prompter.from_pretrained(tmp_path)

    return build_and_reload


def format_prompt(prompter, **options):
    return format_ids(prompter, prompter("Hi", **options)["input_ids"][0])


def test_record_accumulates_and_survives_saving(reload_prompter):
    prompter = reload_prompter(
        {"length_share": 1, "prompt_seconds": 0.2}, {"kinds": "transcription"}
    )
    assert prompter.format == PromptFormat(
        kinds=("tts", "transcription"),
        tags=("<laugh>",),
        has_length_prefix=True,
        requires_length_prefix=True,
        prompt_seconds=0.2,
        seconds_per_character=0.8,
    )
    assert len(prompter.encode_texts(["a<laugh>"])[0]) == 2
    assert format_prompt(prompter) == "<s>Hi [1.60 s]{"
    voice = make_numbered_events(prompter.vocabulary, 3, 9)
    steps = prompter.build_speech_prompt("", voice=voice, voice_text="x", layout="stacked")
    assert prompter.vocabulary.to_events(steps[1:3]) == voice[:2]
    assert not prompter.vocabulary.is_event_id(steps[3:]).any()


def test_untrained_length_prefix_and_voice_prompt_are_omitted(reload_prompter):
    prompter = reload_prompter({})
    voice = make_numbered_events(prompter.vocabulary, 3)
    with pytest.warns(UserWarning, match="trained without voice prompts"):
        assert format_prompt(prompter, voice=voice, length=1) == "<s>Hi{"
    with pytest.raises(InputError, match="trained without voice prompts"):
        prompter.build_speech_prompt("Hi", voice=voice)


def test_transcript_is_required_if_every_voice_prompt_had_one(reload_prompter):
    prompter = reload_prompter({"kinds": ["tts", "voice_transcript"]})
    voice = make_numbered_events(prompter.vocabulary, 3)
    assert format_prompt(prompter, voice=voice, voice_text="t3") == "<s>t3{(3)}Hi{"
    with pytest.raises(InputError, match="had a transcript"):
        prompter("Hi", voice=voice)


def test_untrained_kind_is_rejected(reload_prompter):
    with pytest.raises(InputError, match="not trained on tts examples, only on continuation"):
        reload_prompter({"kinds": "continuation"})("Hi")


def test_run_record_describes_a_model_without_a_prompt_record(reload_prompter, tmp_path):
    run = {"format": "rubato-finetune", "version": 1, "prompt_seconds": 3, "length_share": 0}
    (tmp_path / "rubato_run.json").write_text(json.dumps(run))
    assert reload_prompter().format == PromptFormat(
        kinds=("tts",), tags=("<laugh>",), prompt_seconds=3
    )


@pytest.mark.parametrize("tag", ["", " <x>", "</turn>", "<s>", "<|d3|>", "<|c31:0|>", 3])
def test_invalid_tag_is_rejected(chat_prompter, tag):
    with pytest.raises(InputError, match="tag"):
        validate_tags(chat_prompter.text_tokenizer, [tag])
