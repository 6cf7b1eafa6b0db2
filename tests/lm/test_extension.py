"""Extension of text tokenizers and models with speech tokens."""

import io
from dataclasses import replace

import pytest
import sentencepiece
import torch
from helpers.small_lm import (
    TEXT_VOCAB_SIZE,
    make_byte_tokenizer,
    make_extended_model,
    make_small_model,
)
from helpers.support import SAMPLE, assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer, PhiConfig, PhiForCausalLM

from rubato_sdk import Budget, Detokenizer, InputError, Tokenizer, Vocabulary
from rubato_sdk.lm import Prompter, extend


@pytest.mark.parametrize(
    ("codec", "event_rate", "duration_id_count", "is_tied"),
    [
        ("mimi", 8, 64, True),
        ("mimi", 8, 64, False),
        ("mimi-warp", 8, 256, True),
        ("mimi-fixed", 12.5, 0, True),
    ],
)
def test_extended_model_keeps_its_ids_after_reloading(
    tiny_mimi, tmp_path, codec, event_rate, duration_id_count, is_tied
):
    codec_name = f"{codec}:{tiny_mimi}"
    requested_vocabulary = Vocabulary.from_pretrained(codec_name, depth=3, rate=event_rate)
    text_tokenizer = make_byte_tokenizer()
    model = make_small_model(TEXT_VOCAB_SIZE + 5, tie_word_embeddings=is_tied)
    text_ids = torch.tensor([text_tokenizer("some text")["input_ids"]])
    expected_logits = model(text_ids).logits[..., :TEXT_VOCAB_SIZE]
    vocabulary = extend(text_tokenizer, model, requested_vocabulary)
    extended_size = TEXT_VOCAB_SIZE + 2 + duration_id_count + 3 * 64
    assert (vocabulary.offset, len(text_tokenizer)) == (TEXT_VOCAB_SIZE, extended_size)
    text_tokenizer.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)

    text_tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.allclose(model(text_ids).logits[..., :TEXT_VOCAB_SIZE], expected_logits, atol=1e-6)
    events = Tokenizer.from_pretrained(tmp_path).encode(SAMPLE)
    assert (len(events), events.depth) == (Budget.from_pretrained(tmp_path).events(seconds=5.72), 3)
    ids = vocabulary.to_ids(events, markers=True)
    text = vocabulary.to_text(events, markers=True)
    assert text_tokenizer(text, add_special_tokens=False)["input_ids"] == ids.tolist()
    assert text_tokenizer.decode(ids, skip_special_tokens=True) == text
    expected_audio = Detokenizer.from_pretrained(codec_name).decode(events)
    assert_close(Detokenizer.from_pretrained(tmp_path).decode(ids), expected_audio)

    embeddings = model.get_input_embeddings().weight.clone()
    assert extend(text_tokenizer, model, requested_vocabulary) == vocabulary
    assert len(text_tokenizer) == extended_size
    assert torch.equal(model.get_input_embeddings().weight, embeddings)

    deeper_vocabulary = extend(text_tokenizer, model, replace(vocabulary, depth=5))
    assert (deeper_vocabulary.offset, len(text_tokenizer)) == (
        TEXT_VOCAB_SIZE,
        extended_size + 2 * 64,
    )
    preserved_embeddings = model.get_input_embeddings().weight[:extended_size]
    assert torch.equal(preserved_embeddings, embeddings[:extended_size])
    speech_weights = model.get_output_embeddings().weight[TEXT_VOCAB_SIZE : len(text_tokenizer)]
    assert len(speech_weights.unique(dim=0)) == len(deeper_vocabulary)


def test_tags_keep_their_ids_when_the_vocabulary_grows(tiny_mimi):
    tokenizer = make_byte_tokenizer()
    model = make_small_model()
    vocabulary = extend(tokenizer, model, Vocabulary.from_pretrained(tiny_mimi, depth=1), "<laugh>")
    assert vocabulary.offset == TEXT_VOCAB_SIZE + 1
    embeddings = model.get_input_embeddings().weight[: len(tokenizer)].clone()
    vocabulary = extend(tokenizer, model, replace(vocabulary, depth=2), ["<laugh>", "<sigh>"])
    assert torch.equal(model.get_input_embeddings().weight[: len(embeddings)], embeddings)
    expected_ids = [TEXT_VOCAB_SIZE, vocabulary.offset + vocabulary.size]
    assert Prompter(tokenizer, vocabulary).encode_texts(["<laugh><sigh>"]) == [expected_ids]
    with pytest.raises(InputError, match="control or speech token"):
        extend(tokenizer, model, vocabulary, ["<cough>", "</s>"])
    assert "<cough>" not in tokenizer.get_vocab()


def test_similar_code_vectors_give_similar_embeddings(tiny_mimi):
    model = make_small_model()
    code_vectors = torch.randn(2, 64, 8)
    code_vectors[1, 9] = code_vectors[1, 3] + 0.01
    vocabulary = Vocabulary.from_pretrained(tiny_mimi, depth=2)
    with pytest.raises(InputError, match=r"code_vectors must be \[2, 64, code_size\]"):
        extend(make_byte_tokenizer(), model, vocabulary, code_vectors=code_vectors[:1])
    vocabulary = extend(make_byte_tokenizer(), model, vocabulary, code_vectors=code_vectors)
    weight = model.get_input_embeddings().weight
    distances = (weight - weight[vocabulary.token_ids["<|c1:9|>"]]).norm(dim=1)
    assert distances.argsort()[1] == vocabulary.token_ids["<|c1:3|>"]


def test_new_tokens_get_the_median_output_bias(tiny_mimi):
    config = PhiConfig(
        vocab_size=300,
        hidden_size=16,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = PhiForCausalLM(config)
    model.lm_head.bias.data[:TEXT_VOCAB_SIZE] = -8
    model.lm_head.bias.data[TEXT_VOCAB_SIZE:] = -30
    vocabulary = extend(make_byte_tokenizer(), model, Vocabulary.from_pretrained(tiny_mimi))
    assert set(model.lm_head.bias[: TEXT_VOCAB_SIZE + len(vocabulary)].tolist()) == {-8}


def test_extension_that_would_change_existing_ids_is_rejected(tiny_mimi, tiny_rubato):
    model, prompter = make_extended_model(f"mimi:{tiny_mimi}")
    text_tokenizer = prompter.text_tokenizer
    vocabulary = prompter.vocabulary
    for other_codec in (tiny_rubato, f"mimi-fixed:{tiny_mimi}"):
        with pytest.raises(InputError, match="come from the codec mimi"):
            extend(text_tokenizer, model, Vocabulary.from_pretrained(other_codec))
    with pytest.raises(InputError, match=r"vocabulary.depth \(1\) must be at least .* \(2\)"):
        extend(text_tokenizer, model, replace(vocabulary, depth=1))
    other_tokenizer = make_byte_tokenizer()
    other_tokenizer.add_tokens(["<earlier>"])
    with pytest.raises(InputError, match="offset 258 in `model`, but offset 259 in `tokenizer`"):
        extend(other_tokenizer, model, vocabulary)
    text_tokenizer.add_tokens(["<later>"])
    with pytest.raises(InputError, match="must be contiguous"):
        extend(text_tokenizer, model, replace(vocabulary, depth=3))
    assert len(text_tokenizer) == TEXT_VOCAB_SIZE + len(vocabulary) + 1


@pytest.mark.parametrize("file_name", ["", "tokenizer.json"], ids=["directory", "file"])
def test_tokenizer_path_that_needs_new_tokens_is_rejected_before_the_model_changes(
    tmp_path, file_name
):
    make_byte_tokenizer().save_pretrained(tmp_path)
    model = make_small_model()
    expected_config = model.config.to_dict()
    with pytest.raises(InputError, match="is a path, so its 2306 new tokens would be discarded"):
        extend(tmp_path / file_name, model, Vocabulary.from_pretrained("mimi-warp", depth=1))
    assert len(model.get_input_embeddings().weight) == TEXT_VOCAB_SIZE
    assert model.config.to_dict() == expected_config


def test_path_of_an_extended_tokenizer_is_accepted(prompter, tmp_path):
    prompter.text_tokenizer.save_pretrained(tmp_path)
    assert extend(tmp_path, make_small_model(), prompter.vocabulary) == prompter.vocabulary


def test_prompter_rejects_speech_ids_that_overlap_text_ids(prompter):
    unextended_tokenizer = make_byte_tokenizer()
    # Unknown tokens, which include the speech tokens, then map to id 0.
    unextended_tokenizer.unk_token = unextended_tokenizer.convert_ids_to_tokens(0)
    for text_tokenizer, message in (
        (prompter.text_tokenizer, "offset is 0, but .* has the id 258.*collide with text ids"),
        (unextended_tokenizer, "has no token .*collide with text ids"),
    ):
        with pytest.raises(InputError, match=message):
            Prompter(text_tokenizer, replace(prompter.vocabulary, offset=0))


def test_speech_ids_follow_the_pieces_of_a_sentencepiece_model(tiny_mimi, tmp_path):
    model_file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat on the mat", "a dog ran [1.20 s]"] * 9),
        model_writer=model_file,
        vocab_size=23,
        minloglevel=2,
        hard_vocab_limit=False,
    )
    path = tmp_path / "text.model"
    path.write_bytes(model_file.getvalue())
    processor = sentencepiece.SentencePieceProcessor(str(path))
    model = make_small_model(len(processor))
    vocabulary = extend(path, model, Vocabulary.from_pretrained(tiny_mimi))
    model.save_pretrained(tmp_path)
    assert vocabulary.offset == len(processor)
    prompt_ids = Prompter.from_pretrained(tmp_path)("the cat")["input_ids"]
    assert prompt_ids.tolist() == [[*processor.encode("the cat"), len(processor)]]
    with pytest.raises(InputError, match=r"offset \(0\) is less than the piece count"):
        Prompter(path, replace(vocabulary, offset=0))


def test_65536_codes_keep_their_ids_after_reloading(tmp_path):
    text_tokenizer = make_byte_tokenizer()
    vocabulary = extend(
        text_tokenizer, make_small_model(), Vocabulary.from_pretrained("mimi", depth=32)
    )
    text_tokenizer.save_pretrained(tmp_path)
    tokens, ids = zip(*vocabulary.token_ids.items(), strict=True)
    assert len(ids) == 2 + 64 + 65_536
    assert AutoTokenizer.from_pretrained(tmp_path).convert_tokens_to_ids(tokens) == list(ids)
