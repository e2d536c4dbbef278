"""The dashboard's and the autoscalers' queries, put to a Prometheus that scrapes two gateways."""

import asyncio
import json
import math
import re
import time
from contextlib import suppress

import httpx
import pytest
import yaml

from baton_core.network import LOOPBACK, free_port
from tests.gateway.harness import HELLO, ScriptedWorker, gateway
from tests.support.kubernetes import CHART, render
from tests.support.manual import ROOT, examples
from tests.support.programs import daemon
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

DASHBOARD = json.loads((CHART / "dashboard.json").read_text())
TARGETS = [(p["title"], target) for p in DASHBOARD["panels"] for target in p.get("targets", [])]
VARIABLES = {"$__rate_interval": "1m", "$namespace": "ml", "$service": "baton-gateway"}
COUNTERS = ("kv_bytes_received", "handoffs", "handoff_seconds", "verify_steps", "accepted_tokens")
SCRAPED = "sum(up) == 2 and max(changes(baton_finished_total[1m])) > 1"


def scraping(gateways):
    """With the labels that a ServiceMonitor adds."""
    targets = [client.base_url.netloc.decode() for client in gateways]
    labels = {"namespace": VARIABLES["$namespace"], "service": VARIABLES["$service"]}
    job = {"job_name": "baton", "static_configs": [{"targets": targets, "labels": labels}]}
    job |= {"scrape_interval": "500ms", "authorization": {"credentials": "sesame"}}
    return json.dumps({"scrape_configs": [job]})


async def evaluate(prometheus, query):
    """The labels and the value of each series."""
    reply = (await prometheus.post("/api/v1/query", data={"query": query})).raise_for_status()
    return [(each["metric"], float(each["value"][1])) for each in reply.json()["data"]["result"]]


async def plot(prometheus, target):
    """The value of each line of a panel's query, by its legend."""
    query = re.sub(r"\$\w+", lambda variable: VARIABLES[variable[0]], target["expr"])
    legend = target["legendFormat"].replace("{{", "{").replace("}}", "}")
    return {legend.format(**labels): value for labels, value in await evaluate(prometheus, query)}


async def read_as_autoscaler(prometheus, role):
    """The role's external metric, through the adapter's rule that the manual gives."""
    manifests = render("--set", f"{role}.autoscaling.enabled=true")
    [source] = manifests["HorizontalPodAutoscaler", f"baton-{role}"]["spec"]["metrics"]
    name, selector = (source["external"]["metric"][key] for key in ("name", "selector"))
    matchers = ",".join(f'{label}="{value}"' for label, value in selector["matchLabels"].items())
    _, adapter = map(yaml.safe_load, examples(ROOT / "docs" / "kubernetes.md", "yaml"))
    for rule in adapter["rules"]["external"]:
        offered = await evaluate(prometheus, rule["seriesQuery"])
        if name in {labels["__name__"] for labels, _ in offered}:
            query = rule["metricsQuery"].replace("<<.Series>>", name)
            query = query.replace("<<.LabelMatchers>>", matchers)
            return [value for _, value in await evaluate(prometheus, query)]
    return None


async def test_every_query_has_data_and_counts_a_worker_once(tmp_path):
    worker, address = await ScriptedWorker("decode-0").start(), f"{LOOPBACK}:{free_port()}"
    worker.status.running, worker.status.pages_in_use, worker.status.pages_total = 3, 1, 4
    worker.status.rank_expert_tokens[:], worker.status.expert_imbalance = [5, 3], 1.25
    async with (
        gateway(worker, api_key="sesame") as first,
        gateway(worker, api_key="sesame") as second,
        httpx.AsyncClient(base_url=f"http://{address}", trust_env=False) as prometheus,
    ):

        async def work_has_been_scraped():
            for name in COUNTERS:
                setattr(worker.status, name, getattr(worker.status, name) + 1)
            await first.post("/v1/chat/completions", json={"messages": HELLO})
            await asyncio.sleep(0.2)
            # Later queries keep this time, since a scrape that times out blanks the gauges.
            prometheus.params = {"time": time.time() - 1}
            with suppress(httpx.HTTPError):
                return await evaluate(prometheus, SCRAPED)

        (tmp_path / "prometheus.yml").write_text(scraping([first, second]))
        with daemon("prometheus", tmp_path, f"--web.listen-address={address}"):
            await eventually(work_has_been_scraped)
            lines = [(title, await plot(prometheus, target)) for title, target in TARGETS]
            assert await read_as_autoscaler(prometheus, "decode") == [3]
            assert len(await read_as_autoscaler(prometheus, "gateway")) == 2
    await worker.stop()

    for title, values in lines:
        assert values and all(map(math.isfinite, values.values())), title
    panels = dict(lines)
    assert panels["Workers up"] == {"decode": 1}
    assert panels["Running"] == {"decode-0": 3}
    assert panels["Busiest rank over the mean"] == {"decode-0": 1.25}
    assert panels["Expert tokens by rank"].keys() == {"decode-0 rank 0", "decode-0 rank 1"}
    assert panels["Cache in use"] == {"decode-0": 0.25}
    assert panels["Acceptance length"] == {"decode-0": pytest.approx(2)}
