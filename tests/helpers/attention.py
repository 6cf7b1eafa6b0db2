"""Selects a model's attention implementation, with mock kernels for flash attention."""

from itertools import pairwise

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import modeling_flash_attention_utils

ATTENTION_IMPLEMENTATIONS = ["sdpa", "eager", "flash_attention_2"]


def run_mock_flash_attention(query, key, value, **_):
    """Causal attention on `[..., length, heads, head_dim]`, as `flash_attn_func` computes it."""
    inputs = (tensor.transpose(-3, -2) for tensor in (query, key, value))
    return scaled_dot_product_attention(*inputs, is_causal=True).transpose(-3, -2)


def run_mock_varlen_flash_attention(query, key, value, cu_seqlens_q, cu_seqlens_k, **options):
    """The equivalent of `flash_attn_varlen_func`, on `[total_length, heads, head_dim]`."""
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert cu_seqlens_q.diff().max() <= options["max_seqlen_q"]
    outputs = [
        run_mock_flash_attention(query[start:end], key[start:end], value[start:end])
        for start, end in pairwise(cu_seqlens_q.tolist())
    ]
    return torch.cat(outputs)


def select_attention(monkeypatch, model, implementation):
    """Make `model` use `implementation`. Flash attention runs transformers' own dispatch."""
    kernels = (run_mock_flash_attention, run_mock_varlen_flash_attention, None, None, None)
    monkeypatch.setattr(
        modeling_flash_attention_utils,
        "lazy_import_flash_attention",
        lambda *_, **__: (kernels, (dict, dict)),
    )
    monkeypatch.setattr(model.config, "_attn_implementation", implementation)
