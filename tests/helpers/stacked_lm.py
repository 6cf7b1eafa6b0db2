"""Small flat and stacked models with seeded weights, and a driver for speech backends."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from helpers.small_lm import TEXT_VOCAB_SIZE, make_byte_tokenizer
from rubato_sdk import Events, Vocabulary
from rubato_sdk.lm import Prompter, extend
from rubato_sdk.lm.stacked_model import StackedModel


def make_backbone(model_type="llama", **options):
    """Return a two-layer causal LM with grouped-query attention. `options` override its config."""
    torch.manual_seed(0)
    sizes = {
        "vocab_size": TEXT_VOCAB_SIZE,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "initializer_range": 0.3,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": None,
    }
    config = AutoConfig.for_model(model_type, **sizes | options)
    return AutoModelForCausalLM.from_config(config).eval()


def make_speech_model(layout, codec="mimi", depth=2, **options):
    """Return a model of `layout` and its prompter. `options` are those of `make_backbone`."""
    tokenizer = make_byte_tokenizer()
    model = make_backbone(**options)
    vocabulary = extend(tokenizer, model, Vocabulary.from_pretrained(codec, depth=depth))
    if layout == "stacked":
        model = StackedModel(model, vocabulary).eval()
        for query in model.depth_transformer.head.queries:  # they are initialized to 0
            torch.nn.init.normal_(query.weight, std=0.3)
    return model, Prompter(tokenizer, vocabulary)


def run_segments(backend, segments):
    """Generate `segments` as one batch, and return each one's events and its last error."""
    batch = backend.create_batch(len(segments))
    for key, segment in enumerate(segments):
        batch.add_segment(key, backend.prepare_segment(segment))
    updates = [[] for _ in segments]
    while step_updates := batch.run_step(list(range(len(segments)))):
        for update in step_updates:
            updates[update.key].append(update)
    return [(join_updates(sequence), sequence[-1].error) for sequence in updates]


def join_updates(updates):
    """Return the events of one segment's `updates`, or None if they have none."""
    events = [update.events for update in updates if update.events]
    return Events.join(events) if events else None
