"""GLM's MTP layer in plain PyTorch, since transformers has none that shares its selection.

It reads the stored tensors, keeps no cache, and has latent attention in its unabsorbed form.
"""

import json
from math import inf

import torch
from safetensors.torch import load_file
from torch.nn import functional

from tests.support.oracle import Oracle


class GlmOracle(Oracle):
    def __init__(self, folder):
        super().__init__(folder)
        self.mtp = PlainMtp(folder)

    @torch.no_grad()
    def draft_logits(self, tokens, drafts):
        states = self._model.model(torch.tensor([tokens[:-1]])).last_hidden_state[0]
        following, logits = tokens[1:], []
        for draft in drafts:
            embeddings = self._model.model.embed_tokens(torch.tensor(following))
            drafted = self.mtp(embeddings, states, verified=len(tokens) - 1)[-1:]
            logits.append(self._model.lm_head(drafted)[0])
            states, following = torch.cat([states, drafted]), [*following, draft]
        return torch.stack(logits)


class PlainMtp:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        prefix = f"model.layers.{self.config['num_hidden_layers']}."
        stored = load_file(folder / "model.safetensors")
        self.weights = {
            name.removeprefix(prefix): tensor.float()
            for name, tensor in stored.items()
            if name.startswith(prefix)
        }

    def __call__(self, embeddings, states, verified):
        """Both are [T, hidden]. The rows from `verified` on are those of drafts."""
        halves = self.norm("enorm", embeddings), self.norm("hnorm", states)
        x = self.linear("eh_proj", torch.cat(halves, dim=1))
        x = x + self.attention(self.norm("input_layernorm", x), verified)
        x = x + self.experts(self.norm("post_attention_layernorm", x))
        return self.norm("shared_head.norm", x)

    def attention(self, x, verified):
        heads = self.config["num_attention_heads"]
        nope = self.config["qk_nope_head_dim"]
        rank = self.config["kv_lora_rank"]
        q_a = self.norm("self_attn.q_a_layernorm", self.linear("self_attn.q_a_proj", x))
        q = self.linear("self_attn.q_b_proj", q_a).unflatten(1, (heads, -1))
        kv_a = self.linear("self_attn.kv_a_proj_with_mqa", x)
        latents = self.norm("self_attn.kv_a_layernorm", kv_a[:, :rank])
        kv = self.linear("self_attn.kv_b_proj", latents).unflatten(1, (heads, -1))
        k_rope = self.rotated(kv_a[:, None, rank:]).expand(-1, heads, -1)
        k = torch.cat([kv[..., :nope], k_rope], dim=2)
        q = torch.cat([q[..., :nope], self.rotated(q[..., nope:])], dim=2)

        is_selected = self.selection(x, q_a)
        if self.config.get("index_share_for_mtp_iteration"):
            is_selected[verified:] = is_selected[verified - 1]
        scores = torch.einsum("thd,shd->hts", q, k) / q.shape[2] ** 0.5
        shares = scores.masked_fill(~is_selected, -inf).softmax(2)
        mixed = torch.einsum("hts,shd->thd", shares, kv[..., nope:])
        return self.linear("self_attn.o_proj", mixed.flatten(1))

    def selection(self, x, q_a):
        """[T, T]: whether each token attends to each position."""
        name = "self_attn.indexer"
        width = self.config["index_head_dim"]
        q = self.linear(f"{name}.wq_b", q_a).unflatten(1, (-1, width))
        affine = self.weights[f"{name}.k_norm.weight"], self.weights[f"{name}.k_norm.bias"]
        k = functional.layer_norm(self.linear(f"{name}.wk", x), [width], *affine, eps=1e-6)
        products = self.rotated(q) @ self.rotated(k[:, None])[:, 0].T
        scores = torch.einsum("th,ths->ts", self.linear(f"{name}.weights_proj", x), products.relu())
        is_visible = torch.ones_like(scores, dtype=torch.bool).tril()
        ranks = scores.masked_fill(~is_visible, -inf).argsort(descending=True).argsort()
        return is_visible & (ranks < self.config["index_topk"])

    def experts(self, x):
        scores = self.linear("mlp.gate", x).sigmoid()
        biased = scores + self.weights["mlp.gate.e_score_correction_bias"]
        chosen = biased.topk(self.config["num_experts_per_tok"]).indices
        kept = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen))
        shares = kept / kept.sum(1, keepdim=True) * self.config["routed_scaling_factor"]
        routed = (
            share[:, None] * self.mlp(f"mlp.experts.{expert}", x)
            for expert, share in enumerate(shares.T)
        )
        return sum(routed) + self.mlp("mlp.shared_experts", x)

    def mlp(self, name, x):
        gate = functional.silu(self.linear(f"{name}.gate_proj", x))
        return self.linear(f"{name}.down_proj", gate * self.linear(f"{name}.up_proj", x))

    def rotated(self, x):
        """x is [T, heads, width]. Each of its first pairs turns as a complex number."""
        width = self.config["qk_rope_head_dim"]
        theta = self.config["rope_parameters"]["rope_theta"]
        angles = torch.arange(len(x))[:, None, None] / theta ** (torch.arange(0, width, 2) / width)
        pairs = torch.complex(x[..., 0:width:2], x[..., 1:width:2]) * (1j * angles).exp()
        return torch.cat([torch.view_as_real(pairs).flatten(2), x[..., width:]], dim=2)

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T

    def norm(self, name, x):
        weight = self.weights[f"{name}.weight"]
        return functional.rms_norm(x, weight.shape, weight, self.config["rms_norm_eps"])
