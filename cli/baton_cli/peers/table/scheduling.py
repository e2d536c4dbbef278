"""Batches, queues and priorities."""

from baton_cli.peers.rules import Apply, Refused, Same, Topic, Translated, Unneeded
from baton_cli.peers.translation import Translation
from baton_cli.peers.values import count, sets, vllm_size
from baton_core.settings import Settings


def _for_each_replica(name: str) -> Apply:
    """vLLM limits one data-parallel replica, and Baton a whole worker."""

    def apply(line: Translation, text: str) -> None:
        limit = vllm_size(text)
        line.derive(name, lambda settings: limit * settings.dp_size)
        line.implied.append(name)

    return apply


def _lowers(name: str, *, for_each_replica: bool) -> Apply:
    """For a second limit, beside the one that sizes the peer's buffers."""

    def apply(line: Translation, text: str) -> None:
        def lowest(settings: Settings) -> int:
            limit = vllm_size(text) * (settings.dp_size if for_each_replica else 1)
            other: int = getattr(settings, name) if name in settings.model_fields_set else 0
            return min(limit, other) if other > 0 else limit

        line.amend(name, lowest)

    return apply


def _in_flight(line: Translation, text: str) -> None:
    total = count(text)
    line.amend("max_running_requests", lambda settings: min(settings.max_running_requests, total))
    line.derive("max_queued_requests", lambda settings: total - settings.max_running_requests)


def _chunked_prefill(line: Translation, is_on: bool) -> None:
    if not is_on:
        line.amend("chunked_prefill_size", lambda settings: settings.chunked_prefill_size or -1)


def _scheduling_policy(line: Translation, policy: str) -> None:
    if policy == "priority":
        line.set("schedule_low_priority_values_first", True)
    elif policy == "fcfs":
        line.note("fcfs has no effect: a key's requests of one priority run in order of arrival")
    else:
        raise ValueError("give fcfs or priority")


TOPIC = Topic(
    "Scheduling",
    [
        Same(
            "The same.",
            sglang="""
                --max-running-requests= --chunked-prefill-size= --disable-overlap-schedule
                --schedule-low-priority-values-first --watchdog-timeout=
            """,
        ),
        Same(
            "The same, but 256 by default, where SGLang has no limit.",
            sglang="--max-queued-requests=",
        ),
        Translated(
            "--max-running-requests is this times the number of replicas.",
            _for_each_replica("max_running_requests"),
            vllm="--max-num-seqs=",
        ),
        Translated(
            "Times the number of replicas, it lowers --max-running-requests.",
            _lowers("max_running_requests", for_each_replica=True),
            vllm="--max-num-active-seqs=",
        ),
        Translated(
            "It lowers --max-running-requests.",
            _lowers("max_running_requests", for_each_replica=False),
            sglang="--max-running-requests-cap=",
        ),
        Translated(
            "--chunked-prefill-size is this times the number of replicas.",
            _for_each_replica("chunked_prefill_size"),
            vllm="--max-num-batched-tokens=",
        ),
        Translated(
            "Times the number of replicas, it lowers --chunked-prefill-size.",
            _lowers("chunked_prefill_size", for_each_replica=True),
            vllm="--max-num-scheduled-tokens=",
        ),
        Translated(
            "--max-running-requests and --max-queued-requests add up to it. The next request gets "
            "a 429, and not a 503.",
            _in_flight,
            vllm="--max-num-queued-reqs=",
        ),
        Translated(
            "When it is off and no size is given, --chunked-prefill-size -1.",
            _chunked_prefill,
            vllm="--enable-chunked-prefill",
        ),
        Translated(
            "When it is off, --disable-overlap-schedule.",
            sets("disable_overlap_schedule", lambda is_on: not is_on),
            vllm="--async-scheduling",
        ),
        Translated(
            "priority is --schedule-low-priority-values-first.",
            _scheduling_policy,
            vllm="--scheduling-policy=",
        ),
        Translated("--drain-timeout.", sets("drain_timeout"), vllm="--shutdown-timeout="),
        Unneeded(
            "a request's priority always counts, and can preempt",
            sglang="""
                --enable-priority-scheduling --priority-scheduling-preemption-threshold=
                --retraction-policy=
            """,
        ),
        Unneeded(
            "queues are ordered by fair share, priority and arrival",
            sglang="""
                --schedule-policy= --shortest-prefill-aging-factor= --uniboost-gamma=
                --enable-uniboost-gamma-ada
            """,
            vllm="--cache-aware-admission-threshold= --cache-aware-admission-window=",
        ),
        Unneeded(
            "each step mixes decoding with prompts, of which --chunked-prefill-size bounds the "
            "tokens",
            sglang="""
                --max-prefill-tokens= --prefill-max-requests= --enable-mixed-chunk
                --prefill-decode-interval= --prefill-decode-interval-min-bs=
                --enable-prefill-delayer --prefill-delayer-fill-ratio=
                --prefill-delayer-forward-passes-buckets+ --prefill-delayer-kv-high-watermark=
                --prefill-delayer-max-delay-ms= --prefill-delayer-max-delay-passes=
                --prefill-delayer-mode= --prefill-delayer-queue-min-ratio=
                --prefill-delayer-stall-ticks= --prefill-delayer-token-usage-low-watermark=
                --prefill-delayer-ttft-ticks= --prefill-delayer-wait-seconds-buckets+
                --min-free-slots-delay=
            """,
            vllm="""
                --long-prefill-token-threshold= --long-prefill-token-threshold-adaptive
                --prefill-schedule-interval=
            """,
        ),
        Unneeded(
            "the scheduler admits requests as their pages become free",
            sglang="--schedule-conservativeness=",
            vllm="--scheduler-reserve-full-isl --watermark=",
        ),
        Unneeded(
            "the scheduler's loop needs no tuning",
            sglang="""
                --num-continuous-decode-steps= --scheduler-recv-interval= --sleep-on-idle
                --gc-threshold+ --gc-freeze-on-idle-secs=
            """,
            vllm="--async-scheduling-depth= --performance-mode= --num-scheduler-steps=",
        ),
        Unneeded(
            "--watchdog-timeout is the only watchdog",
            sglang="--soft-watchdog-timeout=",
            vllm="--watchdog-config=",
        ),
        Refused(
            "priorities always count and can preempt, and start from 0; limit each key's in "
            "--api-keys-file",
            sglang="""
                --disable-priority-preemption --abort-on-priority-when-disabled
                --default-priority-value=0
            """,
        ),
        Refused(
            "the queue is bounded in requests; use --max-queued-requests, or each key's token "
            "limit in --api-keys-file",
            vllm="--max-num-queued-tokens=",
        ),
    ],
)
