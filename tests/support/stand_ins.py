"""A stand-in for a kernel that cannot run here."""

import torch


def band(q_len, kv_len, left, right, bottom_right):
    ahead = torch.arange(kv_len) - torch.arange(q_len)[:, None] - (kv_len - q_len) * bottom_right
    return (ahead >= (-(1 << 30) if left < 0 else -left)) & (ahead <= (1 << 30 if right < 0 else right))


class Kernel:
    """Attention and its gradients from a given output and LSE, in float32, one sequence at a time."""

    def __init__(self, q, k, v, sequences, window, scale, bias=None, p=0.0, seed=0, softcap=0.0):
        assert all(x.stride(-1) == 1 and x.shape[-1] % 8 == 0 for x in (q, k, v))
        self.tensors, self.window, self.scale, self.bias, self.softcap = (q, k, v), window, scale, bias, softcap
        self.sequences = list(sequences or [(slice(None), torch.arange(k.shape[1]))])
        self.generator, self.p = torch.Generator().manual_seed(seed), p

    def parts(self):
        q, k, v = self.tensors
        for rows, keys in self.sequences:
            group = q.shape[2] // k.shape[2]
            own = [
                x.float().transpose(1, 2)
                for x in (q[:, rows], *(y[:, keys].repeat_interleave(group, 2) for y in (k, v)))
            ]
            s = own[0] @ own[1].mT * self.scale
            capped = (s / self.softcap).tanh() if self.softcap else s * 0
            s = (capped * self.softcap if self.softcap else s) + (0 if self.bias is None else self.bias.detach())
            kept = (torch.rand(s.shape, generator=self.generator) >= self.p) / (1 - self.p)
            yield rows, keys, *own, s.masked_fill(~band(*s.shape[2:], *self.window), -torch.inf), kept, 1 - capped**2

    def forward(self):
        q, _, v = self.tensors
        out, lse = q.new_empty(*q.shape[:3], v.shape[3]), torch.empty(q.shape[0], q.shape[2], q.shape[1])
        for rows, _, _, _, values, s, kept, _ in self.parts():
            out[:, rows], lse[..., rows] = (s.softmax(-1).nan_to_num() * kept @ values).transpose(1, 2), s.logsumexp(-1)
        return out, lse.nan_to_num(torch.nan, torch.inf, torch.inf)

    def backward(self, grad, out, lse):
        assert grad.is_contiguous() and lse.is_contiguous()
        dq, dk, dv = (torch.zeros(x.shape) for x in self.tensors)
        for rows, keys, queries, key_rows, values, s, kept, d_softcap in self.parts():
            weights, d_out = (s - lse[..., rows, None]).exp(), grad[:, rows].float().transpose(1, 2)
            ds = weights * (d_out @ values.mT * kept - (d_out * out[:, rows].transpose(1, 2)).sum(-1, keepdim=True))
            dq[:, rows] = (ds * d_softcap @ key_rows * self.scale).transpose(1, 2)
            for total, part in ((dk, (ds * d_softcap).mT @ queries * self.scale), (dv, (weights * kept).mT @ d_out)):
                total[:, keys] = part.transpose(1, 2).unflatten(2, (total.shape[2], -1)).sum(3)
        return [x.to(grad.dtype) for x in (dq, dk, dv, ds)]
