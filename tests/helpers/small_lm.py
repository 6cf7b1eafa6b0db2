"""A small text tokenizer and language model with seeded weights."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from rubato_sdk import Vocabulary
from rubato_sdk.lm import Prompter, extend, generation_options

TEXT_VOCAB_SIZE = 258
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<turn>{{ message.role }}:{{ message.content }}</turn>;{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)


def make_byte_tokenizer():
    """Return a tokenizer with `<s>`, `</s>` and one id for each byte."""
    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def make_small_model(vocab_size=TEXT_VOCAB_SIZE, **options):
    """Return a one-layer Llama. `options` override its config."""
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = LlamaConfig(
        vocab_size=vocab_size,
        bos_token_id=0,
        eos_token_id=1,
        initializer_range=0.3,
        **sizes | options,
    )
    return LlamaForCausalLM(config).eval()


def generate_events(model, prompter, texts, sampling_options, **timing):
    """Return the events that `model` generates for each of `texts` under the grammar."""
    torch.manual_seed(0)
    options = generation_options(prompter.vocabulary, **timing)
    sequences = model.generate(**prompter(texts), **options, **sampling_options)
    return [prompter.events(sequence) for sequence in sequences]


def make_extended_model(codec, depth=2):
    """Return a small model with the speech tokens of `codec`, and its prompter."""
    tokenizer = make_byte_tokenizer()
    model = make_small_model()
    vocabulary = extend(tokenizer, model, Vocabulary.from_pretrained(codec, depth=depth))
    return model, Prompter(tokenizer, vocabulary)


def make_chat_model(codec, tags=("<laugh>",), **options):
    """Return a small model at depth 2 and its prompter, with `CHAT_TEMPLATE` and `tags`."""
    tokenizer = make_byte_tokenizer()
    tokenizer.add_tokens(["<turn>", "</turn>"], special_tokens=True)
    tokenizer.chat_template = CHAT_TEMPLATE
    model = make_small_model(len(tokenizer), **options)
    vocabulary = extend(tokenizer, model, Vocabulary.from_pretrained(codec, depth=2), tags=tags)
    return model, Prompter(tokenizer, vocabulary)
