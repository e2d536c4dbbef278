"""The KV cache: its size, its precision, the prefix cache and its tiers."""

from operator import not_

from baton_cli.peers.rules import Refused, Same, Topic, Translated, Unneeded
from baton_cli.peers.translation import Translation
from baton_cli.peers.values import (
    amount,
    chooses,
    count,
    is_empty,
    json_object,
    note_rest,
    sets,
    sglang_size,
)
from baton_core.settings import Settings
from baton_core.settings.tiers import GB

_ONE_TIER_DESIGN = "pages are always written through, and read from storage with a timeout"


def _kv_cache_dtype(line: Translation, name: str) -> None:
    def follows_dtype(settings: Settings) -> None:
        if settings.dtype == "float32":
            raise ValueError("a cache that is not FP8 follows --dtype, which is float32")

    if name in ("fp8", "fp8_e4m3", "fp8_ds_mla"):
        line.set("kv_cache_dtype", "fp8_e4m3")
    elif name in ("bf16", "bfloat16"):
        line.set("kv_cache_dtype", "auto")
        line.check(follows_dtype)
    elif name == "auto":
        line.set("kv_cache_dtype", "auto")
    else:
        raise ValueError("the cache is in --dtype or in FP8; give auto or fp8_e4m3")


def _memory_utilization(line: Translation, text: str) -> None:
    line.set("mem_fraction_static", text)
    line.note(
        "is --mem-fraction-static, which bounds only the weights and the KV cache; lower it if "
        "another program shares the GPUs"
    )


def _blocks(line: Translation, text: str) -> None:
    def tokens(settings: Settings) -> int:
        if "page_size" not in settings.model_fields_set:
            raise ValueError("vLLM's blocks vary in size; add --block-size")
        return count(text) * settings.page_size

    line.derive("max_total_tokens", tokens)


def offload(line: Translation, replica_bytes: float) -> None:
    """vLLM sizes the host tier of a whole replica, and Baton that of a rank."""

    def size(settings: Settings) -> float:
        return replica_bytes / (settings.tp_size // settings.dp_size or 1) / GB

    if replica_bytes:
        line.set("enable_hierarchical_cache", True)
        line.derive("hicache_size", size)
        line.implied.append("hicache_size")


def _storage_path(line: Translation, path: str) -> None:
    def folder(settings: Settings) -> object:
        if settings.has_disk_tier:
            return settings.hicache_storage_dir or path
        line.note("has no effect: it needs --hicache-storage-backend file")
        return None

    if not is_empty(path):
        line.amend("hicache_storage_dir", folder)


def _storage_config(line: Translation, text: str) -> None:
    if text.startswith("@"):
        raise ValueError("give the JSON itself, and not a file")
    config = json_object(text)
    _storage_path(line, config.pop("file_storage_path", ""))
    note_rest(line, config, _ONE_TIER_DESIGN)


TOPIC = Topic(
    "The KV cache",
    [
        Same(
            "The same.",
            sglang="""
                --mem-fraction-static= --page-size= --disable-radix-cache --hicache-ratio=
                --hicache-size=
            """,
        ),
        Translated(
            "The same, with sizes as for --context-length.",
            sets("max_total_tokens", sglang_size),
            sglang="--max-total-tokens=",
        ),
        Translated(
            "--mem-fraction-static. Activations and CUDA graphs come on top of that share, as far "
            "as the GPU has room.",
            _memory_utilization,
            vllm="--gpu-memory-utilization= --device-memory-utilization=",
        ),
        Translated("--page-size.", sets("page_size"), vllm="--block-size="),
        Translated(
            "--max-total-tokens is this times the page size.",
            _blocks,
            vllm="--num-gpu-blocks-override=",
        ),
        Translated(
            "fp8 and fp8_ds_mla are fp8_e4m3, and bf16 and bfloat16 are auto. Other formats are "
            "refused.",
            _kv_cache_dtype,
            sglang="--kv-cache-dtype=",
            vllm="--kv-cache-dtype=",
        ),
        Translated(
            "When it is off, --disable-radix-cache.",
            sets("disable_radix_cache", not_),
            vllm="--enable-prefix-caching",
        ),
        Translated(
            "--enable-hierarchical-cache.",
            sets("enable_hierarchical_cache"),
            sglang="--enable-hierarchical-cache --enable-hicache",
        ),
        Translated(
            "--enable-hierarchical-cache. Its GiB are divided among a replica's ranks, for "
            "--hicache-size.",
            lambda line, text: offload(line, amount(text) * 2**30),
            vllm="--kv-offloading-size=",
        ),
        Translated(
            "file and fast_file are file. Other back ends are refused.",
            chooses(
                "hicache_storage_backend",
                {"file": "file", "fast_file": "file"},
                "give file, with a --hicache-storage-dir that the workers share",
            ),
            sglang="--hicache-storage-backend=",
        ),
        Translated(
            "--hicache-storage-dir, if there is a storage back end.",
            _storage_path,
            sglang="--file-storage-path=",
        ),
        Translated(
            "Its file_storage_path is --hicache-storage-dir.",
            _storage_config,
            sglang="--hicache-storage-backend-extra-config=",
        ),
        Unneeded(
            _ONE_TIER_DESIGN,
            sglang="""
                --hicache-write-policy= --hicache-storage-prefetch-policy=
                --hicache-storage-prefetch-retry-max-attempts=
                --hicache-storage-prefetch-retry-poll-interval=
            """,
        ),
        Unneeded(
            "Baton's tiers have one layout, and take their sizes from --hicache-ratio or "
            "--hicache-size",
            sglang="""
                --hicache-host-memory-fraction= --hicache-host-memory-mode= --hicache-io-backend=
                --hicache-mem-layout= --hicache-storage-head-partition=
                --hicache-storage-key-scheme= --hicache-storage-layer-partition=
                --unified-cache-external-linker-backend= --unified-cache-external-linker-config=
                --enable-linker-mla-dedup --lmcache-config-file= --flexkv-config-file=
                --hisparse-config= --hierarchical-sparse-attention-extra-config=
            """,
        ),
        Unneeded(
            "there is one prefix cache, which evicts the least recently used pages",
            sglang="""
                --radix-eviction-policy= --radix-eviction-policy-config=
                --enable-session-radix-cache --disable-chunked-prefix-cache --strip-thinking-cache
            """,
            vllm="--prefix-cache-retention-interval= --prefix-match-unit=",
        ),
        Unneeded(
            "pages are named by BLAKE2b, a cryptographic hash", vllm="--prefix-caching-hash-algo="
        ),
        Unneeded(
            "Baton lays out and sizes each pool of the cache from the model and the memory",
            sglang="""
                --swa-full-tokens-ratio= --swa-prefix-tails= --disable-hybrid-swa-memory
                --hybrid-kvcache-ratio? --c128-page-size= --enable-page-major-kv-layout
                --enable-unified-memory --prefill-kv-cache-dequant-dtype=
            """,
            vllm="--disable-hybrid-kv-cache-manager --enable-extensible-kv-cache --swap-space=",
        ),
        Unneeded("an FP8 cache computes its own scales", vllm="--calculate-kv-scales"),
        Refused(
            "give --max-total-tokens, for which baton plan prints the bytes of a token",
            vllm="--kv-cache-memory-bytes=",
        ),
        Refused(
            "--kv-cache-dtype sets the precision of every layer's cache and index keys, which "
            "compute their own scales; drop this flag",
            sglang="""
                --quantization-param-path= --indexer-kv-cache-dtype=
                --enable-deepseek-v4-fp4-indexer --enable-fp4-indexer --enable-dsa-fp4-indexer
            """,
            vllm="--kv-cache-dtype-skip-layers+",
        ),
        Refused(
            "use --enable-hierarchical-cache, and --hicache-storage-backend file for a cache that "
            "workers share",
            sglang="""
                --enable-lmcache --enable-flexkv --enable-unified-cache-external-linker
                --radix-cache-backend=
            """,
            vllm="--kv-offloading-backend=native",
        ),
        Refused(
            "a running request's KV cache stays on the device; for more room, use "
            "--kv-cache-dtype fp8_e4m3",
            sglang="--enable-hisparse",
        ),
    ],
)
