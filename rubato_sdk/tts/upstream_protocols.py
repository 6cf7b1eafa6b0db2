"""The requests and replies of vLLM's and llama.cpp's servers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import msgspec

from rubato_sdk.errors import UpstreamError
from rubato_sdk.lm.sampling import SamplingSettings
from rubato_sdk.lm.server_grammars import (
    build_gbnf_grammar,
    build_lark_grammar,
    find_spelling_ids,
    find_stop_ids,
)
from rubato_sdk.tokens.vocabulary import Vocabulary
from rubato_sdk.tts.upstream_client import UpstreamClient

MAX_BIAS = 100.0
"""The magnitude that forbids or forces an id. vLLM clamps `logit_bias` to it."""
_MIN_TOP_P = 1e-6  # vLLM rejects 0
_TokenId = Annotated[int, msgspec.Meta(ge=0, le=(1 << 31) - 1)]


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A request for at most `max_tokens` ids after `prompt_ids`, under the speech grammar."""

    prompt_ids: list[int]
    max_tokens: int
    logit_bias: dict[int, float]
    seed: int
    """Less than 2 ** 31: llama.cpp's seeds have 32 bits, and its largest means "random"."""
    sampling: SamplingSettings


class Chunk(NamedTuple):
    """One event of a streamed completion."""

    ids: list[int]
    is_last: bool
    is_at_token_limit: bool


class _Tokenization(msgspec.Struct):
    tokens: list[_TokenId]


class _ModelMetadata(msgspec.Struct):
    n_ctx: int = 0


class _Model(msgspec.Struct):
    id: str
    owned_by: str = ""
    max_model_len: int | None = None
    meta: _ModelMetadata | None = None


class _ModelList(msgspec.Struct):
    data: list[_Model]


class EngineProtocol(ABC):
    """The HTTP interface of one engine, for one model. It holds no connection."""

    completion_path: ClassVar[str]
    _text_key: ClassVar[str]
    _tokenize_options: ClassVar[dict[str, bool]]

    def __init__(self, model_name: str, tokenizer: Any, vocabulary: Vocabulary) -> None:
        self._model_name = model_name
        self._vocabulary = vocabulary
        self._forbidden_ids = find_stop_ids(tokenizer, vocabulary)

    async def tokenize_text(self, client: UpstreamClient, text: str) -> list[int]:
        """Return the server's ids for `text`, with no beginning-of-text id."""
        body = {"model": self._model_name, self._text_key: text, **self._tokenize_options}
        return (await client.fetch_json("/tokenize", _Tokenization, body)).tokens

    async def detokenize_ids(self, client: UpstreamClient, ids: list[int]) -> str:
        """Return the server's text for `ids`."""
        body = {"model": self._model_name, "tokens": ids}
        reply = await client.fetch_json("/detokenize", dict[str, Any], body)
        return str(reply.get(self._text_key))

    def build_body(self, completion: Completion) -> dict[str, Any]:
        """Return the JSON body of a streamed completion. It overrides the server's sampling."""
        # The bias is finite: llama.cpp must be able to sample a stop token after the end marker.
        logit_bias = dict.fromkeys(self._forbidden_ids, -MAX_BIAS) | completion.logit_bias
        return {
            "model": self._model_name,
            "prompt": completion.prompt_ids,
            "stream": True,
            "max_tokens": completion.max_tokens,
            "logit_bias": logit_bias,
            "seed": completion.seed,
            "temperature": completion.sampling.temperature,
            "top_k": completion.sampling.top_k,
            "top_p": max(completion.sampling.top_p, _MIN_TOP_P),
            "min_p": 0.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
        }

    @abstractmethod
    def parse_chunk(self, data: str) -> Chunk:
        """Parse the data of a server-sent event.

        Raises:
            UpstreamError: If it reports an error.
            msgspec.DecodeError: If it is malformed.
        """


class _VllmChoice(msgspec.Struct):
    token_ids: list[_TokenId] | None = None
    finish_reason: str | None = None


class _VllmChunk(msgspec.Struct):
    choices: list[_VllmChoice] = []
    error: Any = None


class VllmProtocol(EngineProtocol):
    """vLLM's `/v1/completions`, with a structured output. It needs no plug-in."""

    completion_path = "/v1/completions"
    _text_key = "prompt"
    _tokenize_options: ClassVar[dict[str, bool]] = {"add_special_tokens": False}

    def __init__(self, model_name: str, tokenizer: Any, vocabulary: Vocabulary) -> None:
        super().__init__(model_name, tokenizer, vocabulary)
        self._grammar = build_lark_grammar(vocabulary)

    def build_body(self, completion: Completion) -> dict[str, Any]:
        return super().build_body(completion) | {
            "structured_outputs": {"grammar": self._grammar},
            "stop_token_ids": [self._vocabulary.end_id],
            "return_token_ids": True,
            "repetition_penalty": 1.0,
        }

    def parse_chunk(self, data: str) -> Chunk:
        if data == "[DONE]":
            return Chunk([], is_last=True, is_at_token_limit=False)
        chunk = msgspec.json.decode(data, type=_VllmChunk)
        _check_stream_error(chunk.error)
        choice = chunk.choices[0] if chunk.choices else _VllmChoice()
        return Chunk(
            choice.token_ids or [],
            is_last=choice.finish_reason is not None,
            is_at_token_limit=choice.finish_reason == "length",
        )


class _LlamaChunk(msgspec.Struct):
    tokens: list[_TokenId] = []
    stop: bool = False
    stop_type: str = ""
    error: Any = None


class LlamaCppProtocol(EngineProtocol):
    """llama.cpp's `/completion`. Its `/v1/completions` returns no ids."""

    completion_path = "/completion"
    _text_key = "content"
    _tokenize_options: ClassVar[dict[str, bool]] = {"add_special": False, "parse_special": True}

    def __init__(self, model_name: str, tokenizer: Any, vocabulary: Vocabulary) -> None:
        super().__init__(model_name, tokenizer, vocabulary)
        self._grammar = build_gbnf_grammar(vocabulary)
        self._forbidden_ids |= find_spelling_ids(tokenizer, vocabulary)

    def build_body(self, completion: Completion) -> dict[str, Any]:
        body = super().build_body(completion)
        return body | {
            "grammar": self._grammar,
            "logit_bias": list(body["logit_bias"].items()),
            "samplers": ["temperature", "top_k", "top_p"],  # transformers' order, and no others
            "mirostat": 0,
            "dynatemp_range": 0.0,
            "ignore_eos": False,
            "cache_prompt": True,
        }

    def parse_chunk(self, data: str) -> Chunk:
        chunk = msgspec.json.decode(data, type=_LlamaChunk)
        _check_stream_error(chunk.error)
        return Chunk(chunk.tokens, is_last=chunk.stop, is_at_token_limit=chunk.stop_type == "limit")


async def detect_protocol(
    client: UpstreamClient, model_name: str | None, tokenizer: Any, vocabulary: Vocabulary
) -> tuple[EngineProtocol, int]:
    """Return the protocol of the server behind `client`, and its context length for one request.

    Raises:
        UpstreamError: If it is another engine, or `model_name` does not select one model.
    """
    models = (await client.fetch_json("/v1/models", _ModelList)).data
    matches = [model for model in models if model_name in (None, model.id)]
    if len(matches) != 1:
        raise UpstreamError(
            f"the upstream lists the models {[model.id for model in models]}: the upstream model "
            f"must be one of them, not {model_name!r}"
        )
    (model,) = matches
    if model.owned_by == "vllm" and model.max_model_len:
        return VllmProtocol(model.id, tokenizer, vocabulary), model.max_model_len
    if model.owned_by == "llamacpp" and model.meta and model.meta.n_ctx:
        return LlamaCppProtocol(model.id, tokenizer, vocabulary), model.meta.n_ctx
    raise UpstreamError(
        "the upstream must be a vLLM or llama.cpp server that reports the context length of a "
        f"loaded model; got {model.id!r}, owned by {model.owned_by!r}"
    )


def _check_stream_error(error: object) -> None:
    if error is not None:
        raise UpstreamError("the upstream reported an error during generation: see its log")
