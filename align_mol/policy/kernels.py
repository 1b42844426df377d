"""Operations for which torch's own are slow or large: attention's backward pass, linear layers, log-probabilities."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention

_MAX_PREPACKED_BYTES = 2**30
# oneDNN and torch each keep a compiled kernel for the last 1,024 shapes, of about 1 MB. A packed row has a new length
# at every step, so most are never used again.
_KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128", "LRU_CACHE_CAPACITY": "128"}


def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """Queries [H, L, D] on keys and values [H_kv, S, D], with an additive mask [L, S]."""
    if query.device.type == "cpu":
        return _CpuAttention.apply(query, key, value, mask, scale or query.shape[2] ** -0.5)
    # CUDA's fused kernels take a mask or grouped heads, not both.
    key, value = (states.repeat_interleave(len(query) // len(states), 0) for states in (key, value))
    return scaled_dot_product_attention(query[None], key[None], value[None], mask, scale=scale).squeeze(0)


class _CpuAttention(torch.autograd.Function):
    """torch's fused forward pass, with a backward pass made of plain matrix products, which is faster in bfloat16."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(query, key, value, mask)
        ctx.scale = scale
        return scaled_dot_product_attention(query[None], key[None], value[None], mask, scale=scale, enable_gqa=True)[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        query, key, value, mask = ctx.saved_tensors
        # The heads that share a key head become more queries on it.
        queries, upstream = (x.reshape(len(key), -1, x.shape[2]) for x in (query * ctx.scale, upstream))
        scores = queries @ key.mT
        weights = scores.view(-1, *mask.shape).add_(mask).softmax(2).view_as(scores)
        d_scores = (upstream @ value.mT).mul_(weights)
        d_scores.addcmul_(weights, d_scores.sum(2, keepdim=True), value=-1)
        return (d_scores @ key).mul_(ctx.scale).view_as(query), d_scores.mT @ queries, weights.mT @ upstream, None, None


def choose_kernels() -> None:
    """Set torch up, for the whole process, for shapes that change at every step.

    torch prefers cuDNN's attention on an H100 or B200. That builds a plan for each new shape, which can take longer
    than a step, and is reported to corrupt sampling on a B200 (pytorch/pytorch#193893). The CPU's variables are read
    when its first kernel is made, and the user's own values stay.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)
    for name, value in _KERNEL_CACHES.items():
        os.environ.setdefault(name, value)


def prepack(model: Any) -> None:
    """Give a small frozen bfloat16 model on a CPU a second copy of its linear layers, in the layout that oneDNN reads.

    Otherwise each product rearranges its weights first. These are the operations that torch.compile uses for this.
    """
    layers = [layer for layer in model.modules() if type(layer) is torch.nn.Linear]
    suited = (model.device.type, model.dtype) == ("cpu", torch.bfloat16) and has_cpu_bfloat16()
    if suited and sum(layer.weight.nbytes for layer in layers) <= _MAX_PREPACKED_BYTES:
        for layer in layers:
            packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, 32)
            layer.forward = partial(_linear, layer.weight, packed, layer.bias)  # type: ignore[method-assign]


def has_cpu_bfloat16() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _linear(weight: Tensor, packed: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    if inputs.requires_grad or not inputs.numel():
        return linear(inputs, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")


def by_chunks(function: Callable[..., Tensor], out: Tensor, logits: Tensor, *others: Tensor) -> Tensor:
    """Fill `out` with function(logits in float32, *others), a few rows at a time.

    On a CPU the rows then stay in its cache. Results go straight into `out`: kept in a list, they would stop the
    allocator from reusing a chunk's memory, and fresh memory costs more than the arithmetic.
    """
    rows = max((2**19 if logits.device.type == "cpu" else 2**26) // logits.shape[1], 1)
    for part, chunk, *rest in zip(*(tensor.split(rows) for tensor in (out, logits, *others)), strict=True):
        part.copy_(function(chunk.float(), *rest))
    return out


def token_kl(logits: Tensor, base_logits: Tensor, temperature: float) -> Tensor:
    """KL(p ‖ p_base) for each row of logits."""

    def kl(ours: Tensor, base: Tensor) -> Tensor:
        ours, base = ((chunk.float() / temperature).log_softmax(1) for chunk in (ours, base))
        return torch.linalg.vecdot(ours.softmax(1), ours - base)

    return by_chunks(kl, torch.empty(len(logits), device=logits.device), logits, base_logits)


def token_log_probs(logits: Tensor, tokens: Tensor) -> Tensor:
    """log softmax(logits)[token] for each row, in float32 but with no float32 copy of all the logits."""
    return _TokenLogProbs.apply(logits, tokens[:, None])[:, 0]


class _TokenLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor) -> Tensor:
        ctx.save_for_backward(logits, tokens)
        out = torch.empty(tokens.shape, device=logits.device)
        return by_chunks(lambda chunk, chosen: chunk.log_softmax(1).gather(1, chosen), out, logits, tokens)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        def gradient(chunk: Tensor, chosen: Tensor, weight: Tensor) -> Tensor:
            return chunk.softmax(1).mul_(-weight).scatter_add_(1, chosen, weight)

        logits, tokens = ctx.saved_tensors
        return by_chunks(gradient, torch.empty_like(logits), logits, tokens, upstream), None
