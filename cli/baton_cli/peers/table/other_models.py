"""Adapters, media, embeddings, and architectures that Baton does not serve."""

from baton_cli.peers.rules import Refused, Topic, Unneeded

TOPIC = Topic(
    "Other kinds of model",
    [
        Unneeded(
            "it tunes LoRA, which is not on",
            sglang="""
                --device-lora-eviction-policy= --enable-lora-overlap-loading
                --experts-shared-outer-loras --lora-backend= --lora-drain-wait-threshold=
                --lora-eviction-policy= --lora-strict-loading --lora-target-modules*
                --lora-use-virtual-experts --max-device-loras= --max-host-loras= --max-loaded-loras=
                --max-lora-chunk-size= --max-lora-rank= --max-loras-per-batch=
            """,
            vllm="""
                --enable-lora-embedding-modules --enable-mixed-moe-lora-format
                --enable-moe-shared-loras --enable-tower-connector-lora --fully-sharded-loras
                --lora-dtype= --lora-split-k-reduction= --lora-target-modules+ --max-cpu-loras=
                --max-expert-lora-rank= --max-lora-cls-labels= --max-lora-rank= --max-loras=
                --specialize-active-lora
            """,
        ),
        Unneeded(
            "Baton serves text alone, and never fetches or reads media",
            sglang="""
                --disable-multimodal --enable-multimodal --mm-attention-backend=
                --mm-enable-dp-encoder --mm-feature-transport= --mm-global-cache-backend=
                --mm-io-worker-num= --mm-max-concurrent-calls= --mm-per-request-timeout=
                --mm-preprocess-cache-size-mb= --mm-process-config= --mm-processor-worker-num=
                --enable-broadcast-mm-inputs-process --enable-mm-global-cache
                --enable-prefix-mm-cache --keep-mm-feature-on-device --limit-mm-data-per-request=
                --trust-mm-content-hashes --allow-local-media-files --allow-private-media-hosts
                --allowed-local-media-paths* --allowed-media-domains+ --media-url-max-file-size-mb=
                --media-url-timeout= --disable-fast-image-processor --image-processor-backend=
                --language-only --language-model-only --enable-token-space-processor
                --enable-precise-embedding-interpolation --asr-max-buffer-seconds=
                --asr-max-concurrent-sessions= --encoder-transfer-backend= --encoder-bootstrap-port=
                --enable-adaptive-dispatch-to-encoder
            """,
            vllm="""
                --mm-device-do-normalize --mm-encoder-attn-backend= --mm-encoder-attn-dtype=
                --mm-encoder-fp8-scale-path= --mm-encoder-fp8-scale-save-margin=
                --mm-encoder-fp8-scale-save-path= --mm-encoder-tp-mode= --mm-hasher-algorithm=
                --mm-ipc-gpu-memory-gb= --mm-processor-cache-gb= --mm-processor-cache-type=
                --mm-processor-device= --mm-processor-kwargs= --mm-shm-cache-buffer-name=
                --mm-shm-cache-max-object-size-mb= --mm-tensor-ipc= --mm-tensor-refs-config=
                --disable-chunked-mm-input --enable-mm-embeds --interleave-mm-strings
                --limit-mm-per-prompt= --skip-mm-profiling --trust-request-mm-kwargs
                --allowed-local-media-path= --allowed-media-domains+ --media-io-kwargs=
                --video-pruning-method= --video-pruning-rate= --language-model-only
                --encoder-cache-size= --enable-shm-tensor-arena --ec-events-config=
                --ec-manager-config=
            """,
        ),
        Unneeded(
            "it tunes state-space or linear attention layers, which no model here has",
            sglang="""
                --enable-int8-mamba-checkpoint --enable-mamba-cache-stochastic-rounding
                --int8-mamba-ckpt-size= --mamba-backend= --mamba-cache-philox-rounds=
                --mamba-full-memory-ratio= --mamba-max-states-per-path=
                --mamba-radix-cache-strategy= --mamba-ssm-dtype= --mamba-track-interval=
                --max-mamba-cache-size= --enable-linear-replayssm --enable-linear-replayssm-spec
                --linear-replayssm-cache-len= --linear-attn-backend= --linear-attn-decode-backend=
                --linear-attn-prefill-backend= --linear-attn-verify-backend=
                --hybrid-cache-checkpoints-level=
            """,
            vllm="""
                --enable-mamba-cache-stochastic-rounding --enable-mamba-shared-prefix-checkpoint
                --mamba-backend= --mamba-block-size= --mamba-cache-dtype=
                --mamba-cache-philox-rounds= --mamba-prefill-backend= --mamba-ssm-cache-dtype=
                --mamba-ssu-algorithm= --replayssm-buffer-len= --use-replayssm
                --gdn-prefill-backend= --kda-decode-backend= --kda-prefill-backend=
            """,
        ),
        Unneeded(
            "it applies only to models that Baton does not serve",
            sglang="""
                --enable-hi-engram --engram-config= --hi-engram-config=
                --enable-decoder-swa-bounded-replay --enable-encoder-swa-bounded-replay
                --ple-offload-backend= --ple-offload-dir= --ple-offload-embedding
                --inkling2-loop-num-passes= --inkling2-loop-share-cache
                --inkling2-tool-call-author-name-mode= --enable-scattered-sconv --qsa-indexer-dtype=
                --dllm-algorithm-config= --dllm-fdfo --dllm-block-size=
                --disable-normalize-embedding
            """,
            vllm="""
                --engram-config= --swa-bounded-replay --kv-sharing-fast-prefill --cohere-format=
                --cohere-is-reasoning-model --enable-flash-late-interaction
            """,
        ),
        Refused(
            "merge the adapter into the checkpoint, and serve that",
            sglang="--enable-lora --lora-paths*",
            vllm="--enable-lora --lora-modules+ --default-mm-loras=",
        ),
        Refused(
            "Baton has no media encoders; serve them with the peer",
            sglang="--encoder-only --encoder-urls+ --encoder-register-urls+",
            vllm="--mm-encoder-only --ec-transfer-config=",
        ),
        Refused(
            "Baton only generates text, token by token; serve embeddings, scores and diffusion "
            "with the peer",
            sglang="""
                --is-embedding --prefill-only-disable-kv-cache --enable-mis
                --multi-item-scoring-delimiter= --dllm-algorithm=
            """,
            vllm="""
                --runner=auto|generate --convert=auto|none --pooler-config= --diffusion-config= -dc=
                --task=auto|generate
            """,
        ),
    ],
)
