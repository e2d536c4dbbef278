"""A differentiable DeepSeek-V3.2 with its MTP layer, over whole right-padded sequences."""

import torch
from torch import Tensor, nn

from .attention import Attention, Memory, Mode
from .config import CONFIG, DRAFT_STEPS
from .layers import MLP, MoE, RMSNorm, linear


def take(x: Tensor, rows: Tensor) -> Tensor:
    """Each sequence's `rows` of x [batch, tokens, ...]. Rows past the end read the last one."""
    return x[torch.arange(len(x))[:, None], rows.clamp(max=x.size(1) - 1)]


def every_row(tokens: Tensor) -> Tensor:
    return torch.arange(tokens.size(1)).expand_as(tokens)


def _causal(rows: Tensor, positions: Tensor) -> Tensor:
    return rows[:, :, None] >= positions[:, None, :]


class Block(nn.Module):
    def __init__(self, *, dense: bool) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm()
        self.self_attn = Attention()
        self.post_attention_layernorm = RMSNorm()
        self.mlp = MLP(CONFIG.intermediate_size) if dense else MoE()

    def remember(self, x: Tensor, positions: Tensor, mode: Mode) -> Memory:
        return self.self_attn.remember(self.input_layernorm(x), positions, mode)

    def forward(
        self, x: Tensor, positions: Tensor, memory: Memory, visible: Tensor, mode: Mode
    ) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), positions, memory, visible, mode)
        output: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return output


class DraftBlock(Block):
    def __init__(self) -> None:
        super().__init__(dense=False)
        self.enorm = RMSNorm()
        self.hnorm = RMSNorm()
        self.eh_proj = linear(2 * CONFIG.hidden_size, CONFIG.hidden_size)
        self.shared_head = nn.ModuleDict({"norm": RMSNorm()})

    def fuse(self, next_embedding: Tensor, state: Tensor) -> Tensor:
        fused: Tensor = self.eh_proj(torch.cat([self.enorm(next_embedding), self.hnorm(state)], -1))
        return fused


class RecallModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(CONFIG.vocab_size, CONFIG.hidden_size)
        self.layers = nn.ModuleList(
            Block(dense=index < CONFIG.first_k_dense_replace)
            for index in range(CONFIG.num_hidden_layers)
        )
        self.norm = RMSNorm()
        self.lm_head = linear(CONFIG.hidden_size, CONFIG.vocab_size)
        self.draft = DraftBlock()

    def states(self, tokens: Tensor, rows: Tensor, mode: Mode, depth: int | None = None) -> Tensor:
        """The normed states after `depth` layers, or all. The last computes only `rows`."""
        layers = self.layers[:depth]
        positions = every_row(tokens)
        x = self.embed_tokens(tokens)
        for layer in layers:
            assert isinstance(layer, Block)
            wanted = rows if layer is layers[-1] else positions
            memory = layer.remember(x, positions, mode)
            x = layer(take(x, wanted), wanted, memory, _causal(wanted, positions), mode)
        states: Tensor = self.norm(x)
        return states

    def forward(self, tokens: Tensor, rows: Tensor, mode: Mode) -> Tensor:
        """Logits for the token after each of `rows`."""
        logits: Tensor = self.lm_head(self.states(tokens, rows, mode))
        return logits

    def draft_logits(
        self, tokens: Tensor, states: Tensor, rows: Tensor, mode: Mode
    ) -> list[Tensor]:
        """A chain of drafts from each of `rows`, given the target's `states` at every position.

        Step s of the chain from row i is fed token i+s+1 and predicts token i+s+2. As in a server,
        it sees rows up to i built from the target's states, then its own earlier steps.
        """
        draft = self.draft
        positions = every_row(tokens)
        fused = draft.fuse(self.embed_tokens(take(tokens, positions + 1)), states)
        memory = draft.remember(fused, positions, mode)
        visible = _causal(rows, positions)
        own_chain = torch.eye(rows.size(1), dtype=torch.bool).expand(len(rows), -1, -1)

        state = take(states, rows)
        logits = []
        for step in range(DRAFT_STEPS):
            x = draft.fuse(self.embed_tokens(take(tokens, rows + step + 1)), state)
            if step > 0:
                memory = memory.followed_by(draft.remember(x, rows + step, mode))
                visible = torch.cat([visible, own_chain], dim=-1)
            state = draft.shared_head["norm"](draft(x, rows + step, memory, visible, mode))
            logits.append(self.lm_head(state))
        return logits
