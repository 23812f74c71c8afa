"""MXFP8 in float64, from its definition. A scale is held as its byte."""

import math

import torch
from torch.nn.functional import pad


def scale_values(scales):
    return torch.where(scales == 255, math.nan, 2.0 ** (scales.double() - 127))


def spread(per_block, shape, block, axis):
    return per_block.repeat_interleave(block, axis).narrow(axis, 0, shape[axis])


def block_amax(x, axis, block):
    blocks = x.double().split(block, axis)
    return torch.cat([each.abs().amax(axis, keepdim=True) for each in blocks], axis)


def quantize(x, dtype, axis=-1, block=32):
    """Tries every scale, and takes the least under which the block's amax fits."""
    limit = torch.finfo(dtype).max
    amax = block_amax(x, axis, block)
    too_small = amax.unsqueeze(-1) > limit * scale_values(torch.arange(254))
    scales = torch.where(amax.isnan(), 255, too_small.sum(-1)).to(torch.uint8)
    scaled = x.double() / spread(scale_values(scales), x.shape, block, axis)
    return scaled.clamp(-limit, limit).to(dtype), scales


def dequantize(data, scales, axis=-1, block=32):
    return data.double() * spread(scale_values(scales), data.shape, block, axis)


def tiled(scales, axis=-1, *, as_one_matrix=False, padding=255):
    """F8_128x4 memory, under the padded dim. `axis` is that of the blocks.

    `as_one_matrix` is what a quantiser gives for (batch * heads * sequence, features).
    """
    lines = scales.movedim(axis, -1)
    lines = pad(lines, (0, -lines.shape[-1] % 4, 0, -lines.shape[-2] % 128), value=padding)
    dim, matrices = lines.movedim(-1, axis).shape, lines.reshape(-1, *lines.shape[-2:])
    if as_one_matrix and axis == -2:
        matrices = [torch.cat(list(matrices), 1)]
    tiles = (tile for x in matrices for rows in x.split(128) for tile in rows.split(4, 1))
    return torch.cat([torch.cat(tile.split(32), 1).flatten() for tile in tiles]).view(dim)


def tiled_by_sequence(scales, axis, lengths):
    """For ragged data: each head has a run of tiles for every 128 live rows, and then padding."""
    step, memory = 128 if axis == -1 else 4, torch.full_like(tiled(scales, axis), 255)
    for head, place in zip(scales.unbind(1), memory.view(scales.shape[1], -1), strict=True):
        runs = [
            tiled(sequence[start : start + step], axis).flatten()
            for sequence, length in zip(head, lengths, strict=True)
            for start in range(0, -(-length // 128) * step, step)
        ]
        place[: sum(map(len, runs))] = torch.cat(runs)
    return memory


def weights(q, k, scale, keep, sink):
    """The softmax, the sink's share of it, and the log-sum-exp."""
    s = (q @ by_query_head(k, q).mT * scale).masked_fill(~keep, -math.inf)
    logits = torch.cat([s, sink.expand(*s.shape[:-1], 1)], -1)
    stats = logits.logsumexp(-1, keepdim=True)
    p = (logits - stats).exp().nan_to_num(0.0)
    return p[..., :-1], p[..., -1:], stats


def by_query_head(x, q):
    return x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def forward(x, scale, keep, sink, rounded):
    """`rounded` is applied wherever 16-bit attention rounds."""
    p, _, stats = weights(x["q"], x["k"], scale, keep, sink)
    return {"O": rounded(p) @ by_query_head(x["v"], p), "Stats": stats}


def backward(x, scale, keep, sink, rounded, dropout=1.0):
    p, p_sink, _ = weights(x["q"], x["k"], scale, keep, sink)
    delta = (x["o_f16"] * x["dO_f16"]).sum(-1, keepdim=True)
    ds = rounded(p * (x["dO"] @ by_query_head(x["v"], p).mT * dropout - delta) * scale)

    def over_group(gradient, like):
        return gradient.unflatten(1, (like.shape[1], -1)).sum(2)

    return {
        "dQ": ds @ by_query_head(x["k_T"], p),
        "dK": over_group(ds.mT @ x["q_T"], x["k"]),
        "dV": over_group(rounded(p * dropout).mT @ x["dO_T"], x["v"]),
        "dSink_token": -(p_sink * delta).sum((0, 2), keepdim=True),
    }
