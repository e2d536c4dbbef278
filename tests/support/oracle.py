"""transformers, in float32, as the judge of what a model's own answers are."""

from functools import cache

import torch

TOLERANCE = 1e-3


class Judge:
    """A subclass supplies `logits` and `draft_logits`."""

    def logprobs(self, tokens):
        """Of each token but the first, and of every alternative to it."""
        table = self.logits(tokens)[:-1].log_softmax(-1)
        return table[range(len(table)), tokens[1:]], table

    def check(self, prompt, reply):
        """Assert that each log-probability in the reply is the model's; return the worst error."""
        scored = reply.prompt_logprobs + reply.logprobs
        assert len(reply.logprobs) == len(reply.tokens) > 0
        assert len(reply.prompt_logprobs) in (0, len(prompt) - 1)
        chosen, table = (each[-len(scored) :] for each in self.logprobs(prompt + reply.tokens))
        errors = [(torch.tensor([entry.logprob for entry in scored]) - chosen).abs().max()]
        for entry, row in zip(scored, table, strict=True):
            if entry.top_tokens:
                reported = torch.tensor(entry.top_logprobs)
                errors.append((reported - row[entry.top_tokens]).abs().max())
                errors.append((reported - row.topk(len(reported)).values).abs().max())
        worst = float(torch.stack(errors).max())
        assert worst < TOLERANCE
        return worst


class Oracle(Judge):
    """It imports transformers late, so that tests with recorded answers need none."""

    def __init__(self, model):
        from baton_cli.verify.reference_model import load_reference
        from baton_core.checkpoint import locate

        self._model = load_reference(locate(str(model), weights=True))
        self._mtp = None

    @torch.no_grad()
    def logits(self, tokens):
        """Row i predicts token i + 1."""
        return self._model(torch.tensor([tokens])).logits[0]

    @torch.no_grad()
    def draft_logits(self, tokens, drafts):
        """What the MTP layer predicts after `tokens`, and then after each draft but the last."""
        states = self._model.model(torch.tensor([tokens[:-1]])).last_hidden_state
        following, logits = tokens[1:], []
        for draft in drafts:
            positions = torch.arange(len(following))[None]
            drafted = self._draft_model().forward_layer(
                0, states, positions, None, input_ids=torch.tensor([following])
            )[:, -1:]
            logits.append(self._model.lm_head(drafted)[0, 0])
            states, following = torch.cat([states, drafted], dim=1), [*following, draft]
        return torch.stack(logits)

    def _draft_model(self):
        from transformers.modeling_layers import MtpModel

        if self._mtp is None:
            config = self._model.config
            config.num_mtp_layers = 1
            config.mtp_layer_types, config.mtp_mlp_layer_types = ["indexed_attention"], ["sparse"]
            extra_layer = rf"model\.layers\.{config.num_hidden_layers}.*"
            self._model._keys_to_ignore_on_load_unexpected = [extra_layer]
            self._mtp = MtpModel.from_pretrained(self._model).eval()
            # GLM's block also returns its selection, which transformers' MTP layer does not expect.
            self._mtp.layers[0].mtp_block.register_forward_hook(
                lambda _, inputs, out: out[0] if isinstance(out, tuple) else out
            )
        return self._mtp


oracle = cache(Oracle)
