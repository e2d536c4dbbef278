"""Which tokens are drafted ahead."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from baton_core.settings.fields import Count, Section, setting

DEFAULT_DRAFT_STEPS = 3


class SpeculationSettings(Section):
    speculative_algorithm: Literal["EAGLE", "NEXTN", "NGRAM"] | None = setting(
        None, "EAGLE (or NEXTN) drafts with the model's MTP layer, NGRAM from the context."
    )
    speculative_num_steps: Count | None = setting(
        None, f"Tokens drafted ahead. Default: {DEFAULT_DRAFT_STEPS}."
    )
    speculative_num_draft_tokens: Annotated[int, Field(ge=2)] | None = setting(
        None, "Tokens verified in a step: one more than --speculative-num-steps."
    )
    speculative_eagle_topk: Count = setting(1, "Branches at each draft step; only 1 is supported.")

    @field_validator("speculative_algorithm", mode="before")
    @classmethod
    def _any_case(cls, name: object) -> object:
        return name.upper() if isinstance(name, str) else name

    @model_validator(mode="after")
    def _check_speculation_flags(self) -> Self:
        steps = self.speculative_num_steps
        verified = self.speculative_num_draft_tokens
        if self.speculative_eagle_topk > 1:
            raise ValueError("--speculative-eagle-topk must be 1: drafts are chains, not trees")
        if (steps or verified) and not self.speculative_algorithm:
            raise ValueError(
                "--speculative-num-steps and --speculative-num-draft-tokens need "
                "--speculative-algorithm"
            )
        if steps and verified and verified != steps + 1:
            raise ValueError(
                f"--speculative-num-draft-tokens must be {steps + 1}, one more than "
                f"--speculative-num-steps, not {verified}"
            )
        return self

    @property
    def draft_length(self) -> int:
        if self.speculative_algorithm is None:
            return 0
        if self.speculative_num_draft_tokens:
            return self.speculative_num_draft_tokens - 1
        return self.speculative_num_steps or DEFAULT_DRAFT_STEPS

    @property
    def uses_draft_layer(self) -> bool:
        return self.speculative_algorithm in ("EAGLE", "NEXTN")
