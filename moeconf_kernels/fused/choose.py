"""The router's top-k, for which `torch.topk` is slow: its rows are many and short."""

import torch
import triton
import triton.language as tl

TAKEN = tl.constexpr(-(2**31))


def top_k(scores: torch.Tensor, ids: torch.Tensor) -> None:
    """Fill `ids`. Of equal scores the first wins, and NaN beats all, as in torch on a GPU."""
    experts, k = scores.shape[-1], ids.shape[-1]
    tokens, columns = ids.numel() // k, triton.next_power_of_2(experts)
    rows = triton.cdiv(1024, columns)
    _top_k[(triton.cdiv(tokens, rows),)](
        scores.contiguous(), ids, tokens, experts, k, rows, columns
    )


@triton.jit(do_not_specialize=["tokens"])
def _top_k(
    scores: tl.tensor,
    ids: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    expert = tl.arange(0, COLUMNS)[None, :]
    present = (token < tokens) & (expert < EXPERTS)
    score = tl.load(scores + token * EXPERTS + expert, present, other=0.0).to(tl.float32)
    # Integers that sort as the scores do, and leave room below minus infinity.
    bits = score.to(tl.int32, bitcast=True)
    rank = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    rank = tl.where((bits & 0x7FFFFFFF) > 0x7F800000, 0x7FFFFFFF, rank)
    rank = tl.where(present, rank, TAKEN)
    for k in range(K):
        best = rank == tl.max(rank, axis=1, keep_dims=True)
        chosen = tl.min(tl.where(best, expert, COLUMNS), axis=1, keep_dims=True)
        tl.store(ids + token * K + k, chosen, token < tokens)
        rank = tl.where(expert == chosen, TAKEN, rank)
