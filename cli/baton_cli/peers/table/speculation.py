"""Speculative decoding."""

from baton_cli.peers.rules import Refused, Same, Topic, Translated, Unneeded
from baton_cli.peers.table.model import only_the_model
from baton_cli.peers.translation import Translation
from baton_cli.peers.values import chooses, count, json_object, note_rest, sets

_ALGORITHMS = {"eagle": "EAGLE", "nextn": "NEXTN", "ngram": "NGRAM"}
_DRAFTERS = "Baton drafts with the checkpoint's own MTP layer or from n-grams"
_ONE_DRAFTER = "drafts use the model's own kernels and precision, and never change an answer"
_draft_model = only_the_model(f"{_DRAFTERS}; drop the draft model")


def _method(line: Translation, method: str) -> None:
    method = method.lower()
    if method == "mtp" or method.endswith("_mtp"):
        line.set("speculative_algorithm", "EAGLE")
    elif method in ("ngram", "ngram_gpu"):
        line.set("speculative_algorithm", "NGRAM")
    else:
        raise ValueError(f"{_DRAFTERS}; give the method mtp or ngram, and not {method}")


def _config(line: Translation, text: str) -> None:
    config = json_object(text)
    if config.pop("rejection_sample_method", "standard") not in ("standard", "block"):
        raise ValueError("a draft is accepted only if it is right; drop rejection_sample_method")
    if "method" in config:
        _method(line, str(config.pop("method")))
    if "model" in config:
        _model(line, str(config.pop("model")))
    if "num_speculative_tokens" in config:
        line.set("speculative_num_steps", config.pop("num_speculative_tokens"))
    note_rest(line, config, _ONE_DRAFTER)


def _model(line: Translation, model: str) -> None:
    if model in ("ngram", "[ngram]"):
        _method(line, "ngram")
    else:
        _draft_model(line, model)
        line.values.setdefault("speculative_algorithm", "EAGLE")


def resolve_draft_tokens(line: Translation) -> None:
    """For a chain of drafts, SGLang corrects the number of tokens from the number of steps."""
    line.flag = "--speculative-num-draft-tokens"
    steps = str(line.given("speculative_num_steps"))
    tokens = str(line.values.get("speculative_num_draft_tokens"))
    is_mtp = str(line.given("speculative_algorithm")).upper() in ("EAGLE", "NEXTN")
    if is_mtp and steps.isdecimal() and tokens.isdecimal() and int(tokens) != int(steps) + 1:
        line.set("speculative_num_draft_tokens", int(steps) + 1)
        line.note(f"is {int(steps) + 1}, one more than the steps, as SGLang would make it")


TOPIC = Topic(
    "Speculation",
    [
        Translated(
            "EAGLE and NEXTN use the checkpoint's MTP layer, and NGRAM the context. Others are "
            "refused.",
            chooses("speculative_algorithm", _ALGORITHMS, f"{_DRAFTERS}; give EAGLE or NGRAM"),
            sglang="--speculative-algorithm=",
        ),
        Same(
            "The same. As in SGLang, the tokens are corrected to one more than the steps.",
            sglang="--speculative-num-steps= --speculative-num-draft-tokens=",
        ),
        Same("Only 1, since a draft is a chain.", sglang="--speculative-eagle-topk="),
        Translated(
            "The method mtp is --speculative-algorithm EAGLE, and ngram is NGRAM. Other methods "
            "are refused. num_speculative_tokens is --speculative-num-steps.",
            _config,
            vllm="--speculative-config= -sc=",
        ),
        Translated("--speculative-algorithm, for mtp and ngram.", _method, vllm="--spec-method="),
        Translated(
            "--speculative-num-steps.", sets("speculative_num_steps", count), vllm="--spec-tokens="
        ),
        Translated(
            "Accepted if it names the model itself, or ngram.", _model, vllm="--spec-model="
        ),
        Translated(
            "Accepted if it names the model itself.",
            _draft_model,
            sglang="--speculative-draft-model-path= --speculative-draft-model=",
        ),
        Unneeded(
            "n-gram drafts come from the request's own tokens, and need no tuning",
            sglang="""
                --speculative-ngram-branch-length= --speculative-ngram-capacity=
                --speculative-ngram-external-corpus-max-tokens=
                --speculative-ngram-external-corpus-path= --speculative-ngram-external-sam-budget=
                --speculative-ngram-match-type= --speculative-ngram-max-bfs-breadth=
                --speculative-ngram-max-match-window-size= --speculative-ngram-max-trie-depth=
                --speculative-ngram-min-bfs-breadth= --speculative-ngram-min-match-window-size=
            """,
        ),
        Unneeded(
            "it tunes a kind of drafter that is not in use",
            sglang="""
                --speculative-dflash-block-size= --speculative-domino-candidate-pool-size=
                --speculative-dfly-block-size=
                --speculative-dspark-align-verify-tokens-to-graph-tier
                --speculative-dspark-block-size= --speculative-dspark-confidence-sts-path=
                --speculative-dspark-lm-head-dtype= --speculative-dspark-sps-table-path=
                --uno-lora-path= --decoupled-spec-bind-endpoint= --decoupled-spec-connect-endpoints=
                --decoupled-spec-rank= --spec-trace-dir= --enable-multi-layer-eagle
            """,
        ),
        Unneeded(
            "--speculative-num-steps fixes a draft's length",
            sglang="--speculative-adaptive --speculative-adaptive-config=",
        ),
        Unneeded(
            _ONE_DRAFTER,
            sglang="""
                --speculative-attention-mode= --speculative-draft-attention-backend=
                --speculative-draft-kv-cache-dtype= --speculative-draft-load-format=
                --speculative-draft-model-quantization= --speculative-draft-model-revision=
                --speculative-draft-sink-size= --speculative-draft-window-size=
                --speculative-dsa-topk-backend= --speculative-enable-w4a4-mxfp4-megamoe
                --speculative-moe-a2a-backend= --speculative-moe-runner-backend=
                --speculative-token-map= --speculative-use-block-verification
                --speculative-use-rejection-sampling
            """,
        ),
        Refused(
            "a draft is accepted only if the model would have sampled it; drop this flag",
            sglang="--speculative-accept-threshold-single=1 --speculative-accept-threshold-acc=1",
        ),
        Refused(
            "each worker drafts for itself; use --speculative-algorithm",
            sglang="--decoupled-spec-role=",
        ),
    ],
)
