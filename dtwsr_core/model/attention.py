"""Masked self-attention over tokens shaped (B, rows, columns, token types, width).

Each cell's token types are ordered [input, high bands, low band]. In that order every query type
attends to a contiguous range of key types, so global attention slices instead of masking and can
use the fused kernels.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

MAX_ATTENTION_BATCH = 65_535  # the CUDA grid limit, which older fused kernels do not split at


class AttentionRule(NamedTuple):
    """Tokens whose type is in `query_types` attend to tokens whose type is in `key_types`."""

    query_types: range
    key_types: range


def get_attention_rules(high_band_count: int) -> list[AttentionRule]:
    """Return the paper's masks: LEDec's if `high_band_count` is 0, otherwise HDDec's."""
    low_index = 1 + high_band_count
    input_rule = AttentionRule(range(1), range(1))
    if not high_band_count:
        return [input_rule, AttentionRule(range(1, 2), range(2))]
    return [
        input_rule,
        AttentionRule(range(1, low_index), range(low_index)),
        AttentionRule(range(low_index, low_index + 1), range(1, low_index + 1)),
    ]


class Attention(nn.Module):
    """The projections that global and window attention share."""

    def __init__(self, width: int, head_count: int, rules: list[AttentionRule]) -> None:
        super().__init__()
        self.head_count, self.rules = head_count, rules
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def project_qkv(self, sequence: Tensor) -> Tensor:
        """Map (B, length, width) to (3, B, heads, length, head size)."""
        projected: Tensor = self.qkv(sequence)
        return rearrange(projected, "b n (s h d) -> s b h n d", s=3, h=self.head_count)


class GlobalAttention(Attention):
    """Attention over all cells."""

    def forward(self, tokens: Tensor) -> Tensor:
        rows, columns = tokens.shape[1:3]
        query, key, value = self.project_qkv(rearrange(tokens, "b r c k w -> b (k r c) w"))

        def select_types(sequence: Tensor, types: range) -> Tensor:
            return sequence[:, :, types.start * rows * columns : types.stop * rows * columns]

        outputs = [
            F.scaled_dot_product_attention(
                select_types(query, query_types),
                select_types(key, key_types),
                select_types(value, key_types),
            )
            for query_types, key_types in self.rules
        ]
        pattern = "b h (k r c) d -> b r c k (h d)"
        result: Tensor = self.out(rearrange(torch.cat(outputs, 2), pattern, r=rows, c=columns))
        return result


class WindowAttention(Attention):
    """Attention within square windows of cells, with a learned bias for each token pair."""

    mask: Tensor

    def __init__(
        self,
        width: int,
        head_count: int,
        rules: list[AttentionRule],
        window_size: int,
        shifted: bool,
    ) -> None:
        super().__init__(width, head_count, rules)
        self.window_size = window_size
        self.shift = window_size // 2 if shifted else 0
        type_count = rules[-1].query_types.stop
        mask = torch.full((type_count, type_count), -torch.inf)
        for query_types, key_types in rules:
            mask[query_types.start : query_types.stop, key_types.start : key_types.stop] = 0
        self.register_buffer("mask", mask.repeat(window_size**2, window_size**2), persistent=False)
        self.bias = nn.Parameter(torch.zeros(head_count, *self.mask.shape))

    def forward(self, tokens: Tensor) -> Tensor:
        if not self.shift:
            return self._attend_in_windows(tokens)
        # The output is 0 for the border cells, which no shifted window covers.
        before, after = self.shift, self.window_size - self.shift
        interior = self._attend_in_windows(tokens[:, before:-after, before:-after])
        return F.pad(interior, (0, 0, 0, 0, before, after, before, after))

    def _attend_in_windows(self, tokens: Tensor) -> Tensor:
        if not tokens.numel():
            return tokens
        batch_size, rows = tokens.shape[:2]
        window = {"p": self.window_size, "q": self.window_size}
        query, key, value = self.project_qkv(
            rearrange(tokens, "b (r p) (c q) k w -> (b r c) (p q k) w", **window)
        )
        bias = (self.bias + self.mask).to(query.dtype)[None]
        chunks = zip(*(x.split(MAX_ATTENTION_BATCH) for x in (query, key, value)), strict=True)
        outputs = [
            F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2) for q, k, v in chunks
        ]
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        merged: Tensor = self.out(output.flatten(-2))
        pattern = "(b r c) (p q k) w -> b (r p) (c q) k w"
        return rearrange(merged, pattern, b=batch_size, r=rows // self.window_size, **window)
