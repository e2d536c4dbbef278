"""DeepSeek-V4's MTP layer in plain PyTorch, since transformers has none.

It reads the stored tensors, keeps no cache, and shares no code with Baton or transformers.
"""

import json
from math import inf

import torch
from safetensors.torch import load_file
from torch.nn import functional

from tests.support.oracle import Oracle


class V4Oracle(Oracle):
    def __init__(self, folder):
        super().__init__(folder)
        self.mtp = PlainMtp(folder)

    @torch.no_grad()
    def draft_logits(self, tokens, drafts):
        model = self._model.model
        unmerged = []
        with model.hc_head.register_forward_pre_hook(lambda _, inputs: unmerged.extend(inputs)):
            model(torch.tensor([tokens[:-1]]))
        streams, following, logits = unmerged[0][0], tokens[1:], []
        for draft in drafts:
            drafted = self.mtp(model.embed_tokens(torch.tensor(following)), streams)[-1:]
            logits.append(self._model.lm_head(self.mtp.merged(drafted))[0])
            streams, following = torch.cat([streams, drafted]), [*following, draft]
        return torch.stack(logits)


class PlainMtp:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.weights = {
            name.removeprefix("mtp.0."): tensor.float()
            for name, tensor in load_file(folder / "model.safetensors").items()
            if name.startswith("mtp.0.")
        }

    def __call__(self, embeddings, streams):
        """[T, hidden] and [T, n, hidden] → the next streams."""
        from_token = self.linear("e_proj", self.norm("enorm", embeddings))
        streams = self.linear("h_proj", self.norm("hnorm", streams)) + from_token[:, None]
        streams = self.connected("attn", self.attention, streams)
        return self.connected("ffn", self.experts, streams)

    def merged(self, streams):
        [logits] = self.gate_logits("hc_head", streams, [streams.shape[1]])
        return self.norm("norm", self.weighted_sum(logits, streams))

    def connected(self, name, sublayer, streams):
        n = streams.shape[1]
        eps = self.config["hc_eps"]
        pre, post, comb = self.gate_logits(f"hc_{name}", streams, [n, n, n * n])
        comb = comb.view(-1, n, n).softmax(2) + eps
        for axis in [1] + [2, 1] * (self.config["hc_sinkhorn_iters"] - 1):
            comb = comb / (comb.sum(axis, keepdim=True) + eps)
        y = sublayer(self.norm(f"{name}_norm", self.weighted_sum(pre, streams)))
        added = torch.einsum("tj,td->tjd", 2 * post.sigmoid(), y)
        return added + torch.einsum("tij,tid->tjd", comb, streams)

    def gate_logits(self, name, streams, sizes):
        parts = (self.unit(streams.flatten(1)) @ self.weights[f"{name}_fn"].T).split(sizes, dim=1)
        bases = self.weights[f"{name}_base"].split(sizes)
        terms = zip(parts, self.weights[f"{name}_scale"], bases, strict=True)
        return [part * scale + base for part, scale, base in terms]

    def weighted_sum(self, logits, streams):
        return torch.einsum("ti,tid->td", logits.sigmoid() + self.config["hc_eps"], streams)

    def attention(self, x):
        width = self.config["head_dim"]
        groups = self.config["o_groups"]
        q = self.linear("attn.wq_b", self.norm("attn.q_norm", self.linear("attn.wq_a", x)))
        q = self.rotated(self.unit(q.view(len(x), -1, width)))
        kv = self.rotated(self.norm("attn.kv_norm", self.linear("attn.wkv", x))[:, None])[:, 0]

        distances = torch.arange(len(x))[:, None] - torch.arange(len(x))
        is_unseen = (distances < 0) | (distances >= self.config["sliding_window"])
        scores = (torch.einsum("thd,sd->hts", q, kv) / width**0.5).masked_fill(is_unseen, -inf)
        totals = scores.logsumexp(2).logaddexp(self.weights["attn.attn_sink"][:, None])
        heads = torch.einsum("hts,sd->thd", (scores - totals[..., None]).exp(), kv)

        by_group = self.rotated(heads, direction=-1).reshape(len(x), groups, -1)
        wo_a = self.weights["attn.wo_a.weight"].unflatten(0, (groups, -1))
        return self.linear("attn.wo_b", torch.einsum("tgi,goi->tgo", by_group, wo_a).flatten(1))

    def experts(self, x):
        scores = self.linear("ffn.gate", x).exp().log1p().sqrt()
        biased = scores + self.weights["ffn.gate.bias"]
        chosen = biased.topk(self.config["num_experts_per_tok"]).indices
        kept = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen))
        shares = kept / kept.sum(1, keepdim=True) * self.config["routed_scaling_factor"]
        routed = (
            share[:, None] * self.mlp(f"ffn.experts.{expert}", x)
            for expert, share in enumerate(shares.T)
        )
        return sum(routed) + self.mlp("ffn.shared_experts", x)

    def mlp(self, name, x):
        limit = self.config["swiglu_limit"]
        gate = self.linear(f"{name}.w1", x).clamp(max=limit)
        up = self.linear(f"{name}.w3", x).clamp(-limit, limit)
        return self.linear(f"{name}.w2", functional.silu(gate) * up)

    def rotated(self, x, direction=1):
        """x is [T, heads, width]. Each of its last pairs turns as a complex number."""
        width = self.config["qk_rope_head_dim"]
        speeds = self.config["rope_theta"] ** -(torch.arange(0, width, 2) / width)
        angles = direction * torch.arange(len(x))[:, None, None] * speeds
        pairs = torch.complex(x[..., -width::2], x[..., 1 - width :: 2]) * (1j * angles).exp()
        return torch.cat([x[..., :-width], torch.view_as_real(pairs).flatten(2)], dim=2)

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T

    def norm(self, name, x):
        return self.unit(x) * self.weights[f"{name}.weight"]

    def unit(self, x):
        return x / (x.square().mean(-1, keepdim=True) + self.config["rms_norm_eps"]).sqrt()
