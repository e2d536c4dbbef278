"""The chart against a real API server, and its pods as processes."""

import pytest

from tests.support.kubernetes import CHART
from tests.support.node import installed
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

EXAMPLES = sorted(path.name for path in (CHART / "examples").iterdir())
LONGEST_NAME = "n" * 53
PASSWORD = "hunter/2+@:%41?password=#, $(POD_IP) 'é\"\n"
ANY_FIELDS = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
# The Prometheus Operator's kind, without its schema.
SERVICE_MONITORS = {
    "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
    "spec": {
        "group": "monitoring.coreos.com",
        "names": {"kind": "ServiceMonitor", "plural": "servicemonitors"},
        "scope": "Namespaced",
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": ANY_FIELDS}],
    },
}


def all_pods_exist(namespace):
    """Controllers make them, unless admission refuses one: for running as root, say."""
    kinds = ("deployments", "statefulsets")
    workloads = [each for kind in kinds for each in namespace.get(kind, "apis/apps/v1")["items"]]
    return all(each["status"].get("replicas", 0) >= each["spec"]["replicas"] for each in workloads)


def keys(namespace):
    secrets = namespace.get("secrets?fieldSelector=type=Opaque")["items"]
    return [secret["data"] for secret in secrets]


@pytest.mark.parametrize("example", ["../values.yaml", *EXAMPLES])
def test_each_example_installs_upgrades_and_uninstalls(example, namespace):
    release = [LONGEST_NAME, CHART, "--values", CHART / "examples" / example]
    namespace.helm("install", *release)
    wait_for(lambda: all_pods_exist(namespace), 30)
    first_keys = keys(namespace)

    namespace.helm("upgrade", *release, "--set", "images.tag=next,decode.replicas=3")
    wait_for(lambda: all_pods_exist(namespace), 30)
    assert keys(namespace) == first_keys

    namespace.helm("uninstall", LONGEST_NAME)
    wait_for(lambda: not namespace.get("pods")["items"], 60)
    assert not namespace.get("secrets")["items"] and not namespace.get("services")["items"]


def test_the_service_monitor_finds_the_gateway_and_a_key(namespace):
    definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
    namespace.api.post(definitions, json=SERVICE_MONITORS).raise_for_status()
    monitors = namespace.path("servicemonitors", "apis/monitoring.coreos.com/v1")
    wait_for(lambda: namespace.api.get(monitors).is_success)
    monitoring = {"serviceMonitor": True, "labels": {"release": "prometheus"}}
    namespace.helm("install", "baton", CHART, values={"monitoring": monitoring})

    [monitor] = namespace.api.get(monitors).json()["items"]
    service = namespace.get("services/baton-gateway")
    [endpoint], wanted = monitor["spec"]["endpoints"], monitor["spec"]["selector"]["matchLabels"]
    credentials = endpoint["authorization"]["credentials"]
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    assert wanted.items() <= service["metadata"]["labels"].items()
    assert endpoint["port"] in [port["name"] for port in service["spec"]["ports"]]
    assert namespace.secret(credentials["name"])[credentials["key"]]


def test_the_pods_serve_a_completion_and_pass_helm_test(namespace, tmp_path):
    """The brokers' passwords are the user's, and the chart generates the other keys."""
    owner = {"release-name": "baton", "release-namespace": namespace.name}
    metadata = {
        "name": "baton",
        "labels": {"app.kubernetes.io/managed-by": "Helm"},
        "annotations": {f"meta.helm.sh/{key}": value for key, value in owner.items()},
    }
    passwords = {"nats-password": PASSWORD, "redis-password": PASSWORD}
    namespace.create("secrets", {"metadata": metadata, "stringData": passwords})
    with installed(namespace, tmp_path) as (node, gateway):
        assert passwords.items() < namespace.secret("baton").items()
        reply = gateway.complete([5] * 300, ignore_eos=True, headers={"x-session-id": "s"})
        assert reply["usage"]["completion_tokens"] == 4
        wait_for(lambda: gateway.http.get("/v1/sessions/s").is_success, 30)
        wait_for(lambda: gateway.total("kv_bytes_received"), 30)
        assert gateway.http.get("/workers", headers={"authorization": ""}).status_code == 401
        namespace.helm("test", "baton")
        assert not [pod.name for pod in node.pods.values() if PASSWORD[:6] in pod.log]
