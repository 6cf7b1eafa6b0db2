"""The speech grammar in the languages that vLLM and llama.cpp accept with a request.

Both grammars are one or more events and an optional end marker. An engine allows a token that it
regards as a stop token only where the grammar can end, and the end marker may be one. With a
mandatory marker, no token would be allowed there, which aborts llama.cpp.
"""

from __future__ import annotations

import json
import re
from itertools import pairwise
from typing import Any

from rubato_sdk.tokens.vocabulary import Vocabulary

_MAX_STOP_ID_COUNT = 512  # vLLM's logit_bias holds 1,024 ids, and durations need up to 256
_SPELLING_START = re.compile(r"<($|\||0x3C>)")  # the last alternative is the byte token for "<"


def build_lark_grammar(vocabulary: Vocabulary) -> str:
    """Return the grammar for vLLM, whose terminals are ranges of ids."""
    ranges = (f"<[{start}-{stop - 1}]>" for start, stop in pairwise(vocabulary.slot_edges))
    return f"start: event+ <[{vocabulary.end_id}]>?\nevent: {' '.join(ranges)}\n"


def build_gbnf_grammar(vocabulary: Vocabulary) -> str:
    """Return the grammar for llama.cpp, which matches the tokens' text.

    GBNF has no ranges of ids, and a list of every id is about ten times slower to sample under.
    Text tokens can spell this grammar too, so a request must also forbid `find_spelling_ids`.
    """
    prefixes = (
        re.sub(r"\d+\|>$", "", vocabulary.tokens[start - vocabulary.offset])
        for start in vocabulary.slot_edges[:-1]
    )
    event = " ".join(f"{json.dumps(prefix)} index" for prefix in prefixes)
    end_marker = json.dumps(vocabulary.tokens[vocabulary.end_id - vocabulary.offset])
    return f'root ::= ({event})+ {end_marker}?\nindex ::= [0-9]+ "|>"\n'


def find_stop_ids(tokenizer: Any, vocabulary: Vocabulary) -> set[int]:
    """Return the text ids with which an engine may end a response where the grammar can end."""
    special_ids = sorted(
        token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special
    )
    stop_ids = {tokenizer.eos_token_id, *special_ids[:_MAX_STOP_ID_COUNT]}
    return stop_ids - {None, *vocabulary.token_ids.values()}


def find_spelling_ids(tokenizer: Any, vocabulary: Vocabulary) -> set[int]:
    """Return the ids outside `vocabulary` whose text can begin a speech token."""
    return {
        token_id
        for token, token_id in tokenizer.get_vocab().items()
        if token not in vocabulary.token_ids and _SPELLING_START.match(token)
    }
