"""Checks that an upstream server has a model's vocabulary, and that it applies the grammar."""

from __future__ import annotations

from rubato_sdk.errors import UpstreamError
from rubato_sdk.lm.prompts import Prompter
from rubato_sdk.lm.sampling import SamplingSettings
from rubato_sdk.tts.upstream_client import UpstreamClient
from rubato_sdk.tts.upstream_protocols import MAX_BIAS, Completion, EngineProtocol

_PROBE_TEXT = "Rubato compares 42 words of both vocabularies"


async def check_vocabulary(
    client: UpstreamClient, protocol: EngineProtocol, prompter: Prompter
) -> None:
    """Raise `UpstreamError` unless the server's speech and text ids are those of `prompter`."""
    vocabulary = prompter.vocabulary
    edges = vocabulary.slot_edges.tolist()
    expected_ids = [vocabulary.start_id, vocabulary.end_id, *edges[:-1], edges[-1] - 1]
    text = "".join(vocabulary.tokens[token_id - vocabulary.offset] for token_id in expected_ids)
    next_token = f"<|c{vocabulary.depth}:0|>"
    ids = await protocol.tokenize_text(client, text + next_token)
    is_deeper = len(ids) == len(expected_ids) + 1 and (
        prompter.text_tokenizer.convert_tokens_to_ids(next_token) != ids[-1]
    )
    if ids[: len(expected_ids)] != expected_ids or is_deeper:
        raise UpstreamError(
            f"the upstream's model does not have the speech tokens of {vocabulary.codec.name} at "
            f"depth {vocabulary.depth} and offset {vocabulary.offset}: it must serve the same "
            "model, with any LoRA adapter merged"
        )
    (text_ids,) = prompter.encode_texts([_PROBE_TEXT])
    if (await protocol.detokenize_ids(client, text_ids)).strip() != _PROBE_TEXT:
        raise UpstreamError("the upstream's model has another text vocabulary")


async def check_grammar(
    client: UpstreamClient, protocol: EngineProtocol, prompter: Prompter
) -> None:
    """Raise `UpstreamError` unless the grammar overrides a bias towards a text id.

    llama.cpp accepts a request whose grammar it can't parse, and then generates without one.
    """
    vocabulary = prompter.vocabulary
    (text_ids,) = prompter.encode_texts([_PROBE_TEXT])
    completion = Completion(
        prompt_ids=[*text_ids, vocabulary.start_id],
        max_tokens=1,
        logit_bias={text_ids[0]: MAX_BIAS},
        seed=0,
        sampling=SamplingSettings(),
    )
    ids: list[int] = []

    def handle_data(data: str) -> bool:
        chunk = protocol.parse_chunk(data)
        ids.extend(chunk.ids)
        return bool(ids) or chunk.is_last

    await client.read_stream(protocol.completion_path, protocol.build_body(completion), handle_data)
    if not ids or not vocabulary.slot_edges[0] <= ids[0] < vocabulary.slot_edges[1]:
        raise UpstreamError(
            f"the upstream ignored the speech grammar, or streams no ids; got {ids[:1]}: upgrade it"
        )
