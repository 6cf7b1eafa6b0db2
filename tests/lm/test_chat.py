"""Chat templates: only the template's own text and declared tags become added tokens."""

import random

import pytest
from transformers import AutoTokenizer

from rubato_sdk import InputError
from rubato_sdk.lm.chat import ChatTemplate
from rubato_sdk.tokens.text_tokenizer import TextEncoder

FRAGMENTS = [
    *("<laugh>", "<laugh", "<", "|", ">", " ", "é", "<s>", "</s>", "<turn>", "</turn>"),
    *("<|speech:end|>", "<|d3|>", "@@content-0@@", "{{ eos_token }}"),
]


def test_random_content_stays_text_except_for_tags(chat_prompter):
    tokenizer = chat_prompter.text_tokenizer
    added_tokens = {token_id: token for token, token_id in tokenizer.get_added_vocab().items()}
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices(FRAGMENTS, k=rng.randint(1, 8)))
        ids, stop_id = chat_prompter.chat_template.build_prompt(
            ["user"], [chat_prompter.encode_parts([text])]
        )
        assert tokenizer.decode(ids) == f"<s><turn>user:{text}</turn>;<turn>assistant:"
        assert [added_tokens[token_id] for token_id in ids if token_id in added_tokens] == [
            *("<s>", "<turn>"),
            *["<laugh>"] * text.count("<laugh>"),
            *("</turn>", "<turn>"),
        ]
        assert added_tokens[stop_id] == "</turn>"


def test_ordinary_added_token_of_the_template_stays_text(chat_prompter):
    tokenizer = chat_prompter.text_tokenizer
    tokenizer.add_tokens(["◁think▷"])
    tokenizer.chat_template += "◁think▷"
    assert len(TextEncoder(tokenizer)(["◁think▷"])[0]) == len("◁think▷".encode())


@pytest.mark.slow
def test_real_template_gives_the_ids_of_transformers():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    roles = ["user", "assistant", "user"]
    texts = ["Hello there.", "Hi! How are you?", "Fine."]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    ids, stop_id = ChatTemplate(tokenizer).build_prompt(roles, TextEncoder(tokenizer)(texts))
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ids.tolist() == expected
    assert tokenizer.decode(stop_id) == "<|im_end|>"


def test_template_without_control_tokens_ends_with_eos(chat_prompter):
    tokenizer = chat_prompter.text_tokenizer
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    contents = chat_prompter.encode_texts(["a", "b"])
    example = ChatTemplate(tokenizer).build_example(["user", "assistant"], contents)
    assert tokenizer.decode(example.ids) == "user: a\nassistant: b</s>"
    assert tokenizer.decode(example.ids[example.is_target]) == "b</s>"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "requires a chat template"),
        ("{{ raise_exception('roles must alternate') }}", "rejects .* roles must alternate"),
        ("{{ messages[-1].content }}", "omits, repeats or reorders"),
    ],
)
def test_unusable_template_is_rejected(chat_prompter, template, message):
    chat_prompter.text_tokenizer.chat_template = template
    with pytest.raises(InputError, match=message):
        chat_prompter.chat_template.build_prompt(["user"], [[5]])
