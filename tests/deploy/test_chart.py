"""The chart as Helm renders it."""

import json
import re
import shutil
from base64 import b64decode
from importlib.metadata import version

import pytest
import yaml
from typer.testing import CliRunner

from baton_cli.main import app
from baton_core.settings import Settings
from tests.support.kubernetes import CHART, HelmError, helm, render
from tests.support.manual import ROOT, examples

pytestmark = pytest.mark.slow


def workloads(manifests):
    return {
        name.removeprefix("baton-"): manifest["spec"]["template"]
        for (kind, name), manifest in manifests.items()
        if kind in ("Deployment", "StatefulSet")
    }


def variables(pod):
    return {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}


def selects(selector, labels):
    expressions = selector.get("matchExpressions", [])
    return selector["matchLabels"].items() <= labels.items() and all(
        each["operator"] == "In" and labels[each["key"]] in each["values"] for each in expressions
    )


def test_the_chart_lints_and_has_the_version_of_the_package():
    helm("lint", "--strict", CHART)
    assert yaml.safe_load(helm("show", "chart", CHART))["appVersion"] == version("baton-serve")


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ("decode.replica=2", "'replica' not allowed"),
        ("decode.replicas=two", "/decode/replicas"),
        ("gateway.ranks=2", "/gateway/ranks"),
        ("settings.pagesize=64", "'pagesize' not allowed"),
        ("settings.api-key=plain", "'api-key' not allowed"),
        ("prefill.settings.dtype=half", "/prefill/settings/dtype"),
        ("decode.resources.limits.memory=8GB", "/decode/resources/limits/memory"),
        ("service.port=99999", "/service/port"),
        ("decode.autoscaling.metric=cpu", "/decode/autoscaling/metric"),
        ("decode.ranks=3,decode.nodes=2", "decode.ranks (3) is not a multiple of decode.nodes"),
        ("decode.ranks=4,settings.dp-size=8", "decode.ranks (4) is not a multiple of dp-size"),
        ("decode.ranks=2,decode.nodes=2,decode.autoscaling.enabled=true", "decode.nodes to be 1"),
        ("nats.enabled=false", "give nats.url"),
        ("redis.url=redis://elsewhere", "set redis.enabled to false"),
        ("ingress.enabled=true", "ingress.host"),
    ],
)
def test_a_mistake_is_refused_by_name(mistake, named):
    with pytest.raises(HelmError, match=re.escape(named)):
        render("--set", mistake)


@pytest.mark.parametrize(
    ("example", "config", "context_length", "token_bytes"),
    [
        ("v32-h200", "deepseek-v3.2/config.json", 163_840, 48_856),
        ("v32-b200", "deepseek-v3.2/config.json", 163_840, 48_856),
        ("glm5-h200", "configs/zai-org--GLM-5.2-FP8_config.json", 262_144, 54_728),
        ("v4-h200", "configs/deepseek-ai--DeepSeek-V4-Flash_config.json", 1_048_576, 3_894),
    ],
)
def test_the_examples_fit_their_gpus(
    example, config, context_length, token_bytes, public_data, tmp_path
):
    pods = workloads(render("--values", CHART / "examples" / f"{example}.yaml"))
    device = example.rpartition("-")[2].upper()
    shutil.copyfile(public_data / config, tmp_path / "config.json")
    for role, split in [("prefill", "cp_size"), ("decode", "dp_size")]:
        env = {name: value for name, value in variables(pods[role]).items() if value}
        env |= {"BATON_MODEL_PATH": str(tmp_path)}
        arguments = ["plan", "--device", device, "--dist-init-addr", "leader:1", "--json"]
        result = CliRunner().invoke(app, arguments, env=env, catch_exceptions=False)
        [plan] = [each for each in json.loads(result.stdout) if each["role"] == role]
        gpus = pods[role]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
        assert plan[split] == plan["ranks"] == gpus * int(env["BATON_NNODES"])
        assert plan["context_length"] == context_length
        assert plan["bytes_per_token"] == token_bytes  # an FP8 cache, with the draft layer


def test_every_variable_is_a_setting_and_no_key_is_outside_the_secret():
    values = {
        "auth": {"apiKey": "hush", "tlsSecret": "tls"},
        "redis": {"enabled": False, "url": "rediss://:hush@elsewhere"},
    }
    manifests = render(values=values)
    assert "hush" not in json.dumps([m for (kind, _), m in manifests.items() if kind != "Secret"])
    names = {name for pod in workloads(manifests).values() for name in variables(pod)}
    settings = {name.removeprefix("BATON_").lower() for name in names if name.startswith("BATON_")}
    assert {"api_key", "tls_ca"} <= settings <= Settings.model_fields.keys()


@pytest.mark.parametrize(
    ("broker", "url"), [("nats", "tls://a,tls://b"), ("redis", "rediss+sentinel://a,b/name")]
)
def test_several_servers_and_sentinels_are_accepted(broker, url):
    secret = render(values={broker: {"enabled": False, "url": url}})["Secret", "baton"]
    assert b64decode(secret["data"][f"{broker}-url"]).decode() == url


def test_the_redis_of_the_chart_and_of_compose_evicts_at_a_limit():
    compose = yaml.safe_load((CHART.parents[1] / "deploy" / "compose.yaml").read_text())
    [container] = workloads(render())["redis"]["spec"]["containers"]
    for server in (container, compose["services"]["redis"]):
        assert "--maxmemory 512mb --maxmemory-policy allkeys-lru" in " ".join(server["command"])


def test_a_roles_settings_override_the_shared_ones_and_stay_as_written():
    shared = {"max-total-tokens": 2_000_000, "deterministic": True, "served-model-name": "$(HOME)"}
    own = {"deterministic": False, "drain-timeout": 900}
    pods = workloads(render(values={"settings": shared, "decode": {"settings": own}}))
    prefill, decode = variables(pods["prefill"]), variables(pods["decode"])
    assert (prefill["BATON_DETERMINISTIC"], decode["BATON_DETERMINISTIC"]) == ("true", "false")
    assert decode["BATON_MAX_TOTAL_TOKENS"] == "2000000"
    assert decode["BATON_SERVED_MODEL_NAME"] == "$$(HOME)"
    assert pods["decode"]["spec"]["terminationGracePeriodSeconds"] > 900


def test_the_manuals_values_give_every_worker_the_experts_counts():
    [values] = map(yaml.safe_load, examples(ROOT / "docs" / "experts.md", "yaml"))
    pods = workloads(render(values=values))
    for pod in (pods["prefill"], pods["decode"]):
        folder = variables(pod)["BATON_INIT_EXPERT_LOCATION"].rpartition("/")[0]
        mounts = pod["spec"]["containers"][0]["volumeMounts"]
        [name] = [mount["name"] for mount in mounts if mount["mountPath"] == folder]
        assert {"name": name, "configMap": {"name": "expert-counts-1"}} in pod["spec"]["volumes"]


def test_scaling_restarts_no_pod():
    scaled = render("--set", "prefill.replicas=3,decode.replicas=2,gateway.replicas=5")
    assert workloads(scaled) == workloads(render())


def test_only_the_mesh_is_admitted_to_workers_and_brokers():
    manifests = render()
    labels = {name: pod["metadata"]["labels"] for name, pod in workloads(manifests).items()}
    labels["verify"] = manifests["Pod", "baton-verify"]["metadata"]["labels"]
    labels["another release"] = labels["decode"] | {"app.kubernetes.io/instance": "other"}
    policy = manifests["NetworkPolicy", "baton-mesh"]["spec"]
    [[peer]] = [rule["from"] for rule in policy["ingress"]]
    guarded, admitted = (
        {name for name in labels if selects(each["podSelector"], labels[name])}
        for each in (policy, peer)
    )
    assert guarded == {"prefill", "decode", "nats", "redis"}
    assert admitted == {"gateway", "prefill", "decode"}


def test_a_cache_volume_goes_to_the_workers_and_a_keys_file_to_the_gateway():
    values, _ = map(yaml.safe_load, examples(ROOT / "docs" / "kubernetes.md", "yaml"))
    pods = workloads(render("--set", "auth.keysSecret=tenants", values=values))
    for role in "gateway", "prefill", "decode":
        spec, env = pods[role]["spec"], variables(pods[role])
        mounts = {each["name"]: each["mountPath"] for each in spec["containers"][0]["volumeMounts"]}
        volumes = {each.pop("name"): each for each in spec["volumes"]}
        assert mounts.keys() == volumes.keys()
        if role == "gateway":
            assert env["BATON_API_KEYS_FILE"] == f"{mounts['keys']}/keys.yaml"
            assert "kv-cache" not in mounts and "BATON_ADMIN_API_KEY" in env
        else:
            assert volumes["kv-cache"] == {"persistentVolumeClaim": {"claimName": "kv-cache"}}
            assert env["BATON_HICACHE_STORAGE_SIZE"] == "900"
            assert env["BATON_HICACHE_STORAGE_DIR"] == mounts["kv-cache"]
            assert env["BATON_HICACHE_STORAGE_BACKEND"] == "file" and "keys" not in mounts
