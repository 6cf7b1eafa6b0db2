"""LoRA adapters with speech rows, checked against PEFT's own loader."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from helpers.small_lm import TEXT_VOCAB_SIZE, make_byte_tokenizer
from peft import AutoPeftModelForCausalLM

from rubato_sdk import Budget, Detokenizer, InputError, ModelError, Tokenizer, Vocabulary
from rubato_sdk.lm import Prompter, extend, load_language_model, merge_lora
from rubato_sdk.lm.extension import get_tag_ids
from rubato_sdk.lm.lora import add_lora, load_causal_model, save_adapter

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
ARCHITECTURES = {
    "tied": ("llama", {"tie_word_embeddings": True, "intermediate_size": 8}),
    "untied": ("llama", {"intermediate_size": 8}),
    "padded": ("llama", {"intermediate_size": 8, "vocab_size": 320}),
    "padded beyond the speech ids": ("llama", {"intermediate_size": 8, "vocab_size": 512}),
    "output bias": ("phi", {"intermediate_size": 8}),
    "Conv1D": ("gpt2", {"bos_token_id": 0, "eos_token_id": 1}),
    "scaled embeddings": ("gemma2", {"intermediate_size": 8, "num_key_value_heads": 1}),
    "recurrent": ("mamba", {}),
}


def train_adapter(directory, tiny_mimi, architecture="tied"):
    """Save a base model and an adapter with random updates. Return the adapted model."""
    model_type, options = ARCHITECTURES[architecture]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        model_type, **{"vocab_size": TEXT_VOCAB_SIZE} | SIZES | options
    )
    base_model = transformers.AutoModelForCausalLM.from_config(config)
    if architecture == "output bias":
        base_model.lm_head.bias.data.exponential_()
    base_model.save_pretrained(directory / "base")
    model = load_causal_model(directory / "base")
    tokenizer = make_byte_tokenizer()
    vocabulary = Vocabulary.from_pretrained(tiny_mimi, depth=2)
    extend(tokenizer, model, vocabulary, ["<laugh>"], pad_embeddings=False)
    adapter_model = add_lora(model, range(TEXT_VOCAB_SIZE, len(tokenizer)), rank=2)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    save_adapter(adapter_model, directory / "adapter")
    tokenizer.save_pretrained(directory / "adapter")
    return model.eval()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_adapter_has_the_same_logits_in_peft_and_when_merged(tiny_mimi, tmp_path, architecture):
    ids = torch.tensor([[5, 258, 259, 300, 452, 7]])
    expected = train_adapter(tmp_path, tiny_mimi, architecture)(ids).logits
    merge_lora(tmp_path / "adapter", tmp_path / "merged")
    for model in (
        AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"),
        load_language_model(tmp_path / "adapter", device="cpu"),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
    ):
        torch.testing.assert_close(model(ids).logits, expected, rtol=0, atol=1e-4)


def test_adapter_directory_loads_in_every_from_pretrained(tiny_mimi, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_adapter(Path(), tiny_mimi)  # the base model's path is relative
    monkeypatch.chdir(tmp_path / "adapter")
    merge_lora(".", tmp_path / "merged")
    expected = Vocabulary.from_pretrained(tiny_mimi, depth=2, offset=TEXT_VOCAB_SIZE + 1)
    for directory in (tmp_path / "adapter", tmp_path / "merged"):
        for loader in (Budget, Detokenizer, Prompter, Tokenizer):
            vocabulary = loader.from_pretrained(directory).vocabulary
            assert (vocabulary.offset, vocabulary.tokens) == (expected.offset, expected.tokens)
        assert expected.end_id in load_language_model(directory).generation_config.eos_token_id
        tokenizer = Prompter.from_pretrained(directory).text_tokenizer
        assert get_tag_ids(tokenizer) == {"<laugh>": TEXT_VOCAB_SIZE}


def test_moved_or_changed_base_model_is_reported(tiny_mimi, tmp_path):
    train_adapter(tmp_path, tiny_mimi)
    shutil.move(tmp_path / "base", tmp_path / "moved")
    with pytest.raises(ModelError, match="needs its base model"):
        load_language_model(tmp_path / "adapter")
    model = load_language_model(
        tmp_path / "adapter", base_model=tmp_path / "moved", dtype="float16"
    )
    assert model.dtype == torch.float16
    changed_model = load_causal_model(tmp_path / "moved")
    changed_model.model.layers[0].mlp.up_proj.weight.data += 0.002
    changed_model.save_pretrained(tmp_path / "base")
    with pytest.raises(ModelError, match="differ from those that the adapter"):
        load_language_model(tmp_path / "adapter")


def test_invalid_directories_are_rejected(tiny_mimi, tmp_path):
    train_adapter(tmp_path, tiny_mimi)
    with pytest.raises(ModelError, match="has no speech tokens"):
        load_language_model(tmp_path / "base")
    with pytest.raises(InputError, match="is not a LoRA adapter"):
        merge_lora(tmp_path / "base", tmp_path / "merged")
    with pytest.raises(InputError, match="is not an empty directory"):
        merge_lora(tmp_path / "adapter", tmp_path / "base")
    (tmp_path / "adapter" / "adapter_model.safetensors").write_bytes(b"truncated")
    with pytest.raises(ModelError, match="can't load the adapter"):
        merge_lora(tmp_path / "adapter", tmp_path / "merged")
    (tmp_path / "adapter" / "adapter_config.json").write_text(json.dumps([]))
    with pytest.raises(ModelError, match="can't load the adapter"):
        load_language_model(tmp_path / "adapter")
    assert not (tmp_path / "merged").exists()
