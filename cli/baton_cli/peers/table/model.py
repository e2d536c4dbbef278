"""The checkpoint, its precision, and how it is loaded."""

from pathlib import Path

from baton_cli.checkpoints import declared_quantization, model_folder
from baton_cli.peers.rules import Apply, Refused, Same, Topic, Translated, Unneeded
from baton_cli.peers.translation import Translation
from baton_cli.peers.values import chooses, is_empty, sets, sglang_size, vllm_size
from baton_core.checkpoint import read_served_config
from baton_core.settings import Settings

_DTYPES = {"auto": "auto", "bfloat16": "bfloat16", "float": "float32", "float32": "float32"}
# By the peers' names, many of which only choose a kernel.
_CHECKPOINT_FORMATS = {
    **dict.fromkeys(["fp8", "deepseek_v4_fp8"], ("fp8",)),
    **dict.fromkeys(["awq", "awq_marlin", "auto_awq"], ("awq",)),
    **dict.fromkeys(["gptq", "gptq_marlin", "auto_gptq"], ("gptq",)),
    **dict.fromkeys(["modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed"], ("modelopt",)),
    "compressed-tensors": ("compressed-tensors",),
    "moe_wna16": ("awq", "gptq"),
}
_ENCODERS = {"deepseek_v32": "DeepseekV32ForCausalLM", "deepseek_v4": "DeepseekV4ForCausalLM"}


def _max_model_len(line: Translation, text: str) -> None:
    is_automatic = is_empty(text) or text.lower() in ("auto", "-1")
    line.set("context_length", None if is_automatic else vllm_size(text))


def _quantization(line: Translation, name: str) -> None:
    def is_the_checkpoints(settings: Settings) -> None:
        declared = declared_quantization(model_folder(settings.model_path))
        if declared not in _CHECKPOINT_FORMATS[name]:
            raise ValueError(
                f"the checkpoint is {f'in {declared}' if declared else 'not quantised'}, and Baton "
                f"does not convert to {name}; drop the flag, or serve a checkpoint in that format"
            )

    if name in _CHECKPOINT_FORMATS:
        line.set("quantization", None)
        line.check(is_the_checkpoints)
        line.note(f"{name} has no effect: Baton reads the format from the checkpoint")
    elif name in ("int4", "int8") or is_empty(name):
        line.set("quantization", None if is_empty(name) else name)
    else:
        raise ValueError("drop it to use the checkpoint's own format, or give int4 or int8")


def _tokenizer_mode(line: Translation, mode: str) -> None:
    def is_the_models(settings: Settings) -> None:
        [architecture] = read_served_config(model_folder(settings.model_path))["architectures"]
        if architecture != _ENCODERS[mode]:
            raise ValueError(
                f"{mode} is not the prompt format of {architecture}; drop the flag, or give "
                "--chat-template"
            )

    if mode in _ENCODERS:
        line.check(is_the_models)
    elif mode not in ("auto", "hf", "slow"):
        raise ValueError("Baton reads the checkpoint's tokenizer.json; drop the flag")
    line.note("has no effect: Baton finds the tokenizer and the prompt format in the checkpoint")


def only_the_model(advice: str) -> Apply:
    """For a flag that names a second checkpoint."""

    def apply(line: Translation, path: str) -> None:
        def is_the_model(settings: Settings) -> None:
            if Path(path).resolve() != Path(settings.model_path).resolve():
                raise ValueError(advice)

        if not is_empty(path):
            line.check(is_the_model)

    return apply


def _revision(line: Translation, revision: str) -> None:
    def is_what_is_served(settings: Settings) -> None:
        if not Path(settings.model_path).expanduser().exists():
            raise ValueError(
                f"Baton downloads only the main branch; run hf download {settings.model_path} "
                f"--revision {revision}, and serve the folder that it prints"
            )

    if revision != "main" and not is_empty(revision):
        line.check(is_what_is_served)


def _exports(variable: str) -> Apply:
    def apply(line: Translation, value: str) -> None:
        # A bare --hf-token asks for the saved login, which the hub's client uses anyway.
        if not is_empty(value) and value.lower() != "true":
            line.environment[variable] = value

    return apply


_ONE_FOLDER = only_the_model("put these files in the model's folder, and drop the flag")

TOPIC = Topic(
    "The model and its weights",
    [
        Same(
            "The same.",
            sglang="--model-path= --model= --model-loader-extra-config=",
            vllm="--model= --model-loader-extra-config=",
        ),
        Translated(
            "The same. 128k is 128,000, 128Ki is 131,072 and 1M is 1,000,000.",
            sets("context_length", sglang_size),
            sglang="--context-length=",
        ),
        Translated(
            "--context-length. 128k is 128,000, 128K is 131,072 and 1M is 1,048,576. With auto "
            "or -1, it is the longest that fits.",
            _max_model_len,
            vllm="--max-model-len=",
        ),
        Translated(
            "The same for bfloat16 and float32. float16 is refused.",
            chooses("dtype", _DTYPES, "Baton computes in bfloat16 or float32; give one of them"),
            sglang="--dtype=",
            vllm="--dtype=",
        ),
        Translated(
            "The name of the checkpoint's own format is accepted, and any other is refused. "
            "Baton's own int4 and int8 round the weights while loading.",
            _quantization,
            sglang="--quantization=",
            vllm="--quantization= -q=",
        ),
        Translated(
            "Accepted if it names what Baton finds in the checkpoint.",
            _tokenizer_mode,
            sglang="--tokenizer-mode=",
            vllm="--tokenizer-mode=",
        ),
        Translated(
            "Accepted if it names the model.",
            _ONE_FOLDER,
            sglang="--tokenizer-path=",
            vllm="--tokenizer=",
        ),
        Translated("Accepted if it names the model.", _ONE_FOLDER, vllm="--hf-config-path="),
        Translated(
            "Accepted for main, and for a model in a folder.",
            _revision,
            sglang="--revision=",
            vllm="--revision=",
        ),
        Translated("As --revision.", _revision, vllm="--tokenizer-revision="),
        Translated(
            "The variable HF_HUB_CACHE.",
            _exports("HF_HUB_CACHE"),
            sglang="--download-dir=",
            vllm="--download-dir=",
        ),
        Translated("The variable HF_TOKEN.", _exports("HF_TOKEN"), vllm="--hf-token?"),
        Unneeded(
            "code in a checkpoint never runs",
            sglang="--trust-remote-code",
            vllm="--trust-remote-code --code-revision=",
        ),
        Unneeded(
            "Baton has one implementation of each model",
            sglang="--model-impl= --tokenizer-backend=",
            vllm="--model-impl=",
        ),
        Unneeded(
            "each rank reads its own shards, on the threads of --model-loader-extra-config",
            sglang="""
                --weight-loader-disable-mmap --weight-loader-drop-cache-after-load
                --weight-loader-prefetch-checkpoints --weight-loader-prefetch-num-threads=
                --startup-weight-load-mode= --weight-cache-mode= --weight-cache-socket=
                --weight-cache-timeout= --weight-cache-transport=
            """,
            vllm="""
                --safetensors-load-strategy= --safetensors-prefetch-block-size=
                --safetensors-prefetch-num-threads= --ignore-patterns+ --use-tqdm-on-load
                --pt-load-map-location= --shuffle-safetensors-files --max-parallel-loading-workers=
                --enable-ep-weight-filter
            """,
        ),
        Unneeded("the head always gives float32 logits", sglang="--enable-fp32-lm-head"),
        Unneeded(
            "Baton reads the format from the checkpoint", vllm="--allow-deprecated-quantization"
        ),
        Unneeded(
            "weights are loaded once, from the checkpoint, and stay on their devices",
            sglang="""
                --remote-instance-weight-loader-backend=
                --remote-instance-weight-loader-seed-instance-ip=
                --remote-instance-weight-loader-seed-instance-service-port=
                --remote-instance-weight-loader-send-weights-group-ports=
                --remote-instance-weight-loader-start-seed-via-transfer-engine
                --engine-info-bootstrap-port= --modelexpress-config= --weight-version=
                --rl-quant-profile= --enable-weights-cpu-backup --enable-draft-weights-cpu-backup
                --offload-num-in-group= --offload-prefetch-step= --offload-mode=
                --paged-experts-enable-disk --paged-experts-host-memory-gb=
                --paged-experts-num-resident= --kt-method= --kt-cpuinfer= --kt-threadpool-count=
                --kt-num-gpu-experts= --kt-max-deferred-experts-per-token=
            """,
            vllm="""
                --sleep-mode-backend= --sleep-mode-offload-cudagraph
                --sleep-preserve-parameter-names+ --enable-cumem-allocator
                --enable-nccl-comm-suspend --offload-num-in-group= --offload-prefetch-step=
                --offload-backend= --offload-params+ --cpu-offload-params+
            """,
        ),
        Refused(
            "Baton loads a Hugging Face checkpoint of safetensors files; serve one, without this "
            "flag",
            sglang="""
                --load-format=auto|safetensors|hf|fastsafetensors|instanttensor|runai_streamer
                --model-config-parser=auto|hf --decrypted-config-file=
                --decrypted-draft-config-file= --model-type=auto|llm
            """,
            vllm="""
                --load-format=auto|safetensors|hf|fastsafetensors|instanttensor|runai_streamer
                --config-format=auto|hf
            """,
        ),
        Refused(
            "make the change in a copy of the model's config.json, and serve that folder",
            sglang="--json-model-override-args=",
            vllm="--hf-overrides= --disable-sliding-window --rope-scaling= --rope-theta=",
        ),
        Refused(
            "quantise the checkpoint beforehand, or use --quantization int4 or int8",
            sglang="""
                --modelopt-checkpoint-restore-path= --modelopt-checkpoint-save-path=
                --modelopt-export-path= --modelopt-quant= --quantize-and-serve --torchao-config=
            """,
            vllm="--quantization-config=",
        ),
        Refused(
            "all weights stay on the devices; raise --tp-size, or use --quantization or --device "
            "cpu",
            sglang="""
                --cpu-offload-gb=0 --offload-group-size=-1|0 --enable-paged-experts
                --kt-weight-path=
            """,
            vllm="--cpu-offload-gb=0 --offload-group-size=-1|0",
        ),
        Refused(
            "a worker keeps its weights until it exits; restart it to change them or to free its "
            "memory",
            sglang="""
                --enable-memory-saver --checkpoint-prepare-on-startup
                --checkpoint-engine-wait-weights-before-ready --enable-prefill-weight-versions
            """,
            vllm="--enable-sleep-mode --checkpoint-prepare-on-startup --weight-transfer-config=",
        ),
        Refused(
            "Baton does not verify or delete a checkpoint's files; do that in the script that "
            "starts it",
            sglang="--model-checksum? --delete-ckpt-after-loading",
        ),
    ],
)
