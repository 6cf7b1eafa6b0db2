"""A worker that runs vLLM's CUDA wheel on a CPU, with torch in place of six compiled kernels.

vLLM's own Python environment imports it, as `--worker-cls vllm_cpu_worker.Worker`.
"""

from itertools import pairwise

import torch
from vllm.v1.attention.backends.cpu_attn import ops
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.cpu_worker import CPUWorker


def write_kv_cache(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    """The caches are `[block, head, position in block, head_size]`."""
    token_indices = torch.nonzero(slot_mapping >= 0)[:, 0]
    slots = slot_mapping[token_indices]
    block_size = key_cache.shape[2]
    key_cache[slots // block_size, :, slots % block_size] = key[token_indices]
    value_cache[slots // block_size, :, slots % block_size] = value[token_indices]


def compute_paged_attention(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    for index, (start, stop) in enumerate(pairwise(query_start_loc.tolist())):
        length = int(seq_lens[index])
        blocks = block_table[index, : length // key_cache.shape[2] + 1].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length]
            for cache in (key_cache, value_cache)
        )
        mask = torch.ones(stop - start, length, dtype=torch.bool).tril(length - (stop - start))
        output[start:stop] = torch.nn.functional.scaled_dot_product_attention(
            query[start:stop].transpose(0, 1), keys, values, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def mask_top_k_top_p(logits, k, p):
    logits.copy_(apply_top_k_top_p_pytorch(logits, k, p))


class Worker(CPUWorker):
    def __init__(self, *arguments, **options):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        torch.ops._C.cpu_attn_has_isa = lambda name: False
        ops.cpu_attn_get_scheduler_metadata = lambda **_: None
        ops.cpu_attn_reshape_and_cache = write_kv_cache
        ops.cpu_attention_with_kv_cache = compute_paged_attention
        ops.cpu_topk_topp_exact = mask_top_k_top_p
        super().__init__(*arguments, **options)
