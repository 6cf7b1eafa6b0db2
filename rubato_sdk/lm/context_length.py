"""The number of positions that a language model supports."""

from __future__ import annotations

from typing import Any

from rubato_sdk.lm.duration_constraints import NO_LIMIT


def get_context_length(config: Any) -> int:
    """Return the context of the model with the transformers `config`, or `NO_LIMIT`."""
    config = config.get_text_config(decoder=True)
    rope_parameters = getattr(config, "rope_parameters", None) or {}
    # LongRoPE changes every frequency at this length, which invalidates a whole batch's KV cache.
    if rope_parameters.get("rope_type") == "longrope":
        return int(rope_parameters["original_max_position_embeddings"])
    lengths = (getattr(config, name, 0) or 0 for name in ("max_position_embeddings", "max_seq_len"))
    return next((int(length) for length in lengths if length > 0), NO_LIMIT)
