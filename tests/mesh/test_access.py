"""Keys, the mesh's secret, and TLS on gRPC and on both brokers."""

import logging
from types import SimpleNamespace

import grpc
import pytest
import trustme
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc

from baton_core.access import Trust, warn_if_exposed
from baton_core.bus import Bus
from baton_core.errors import StartupError
from baton_core.network import LOOPBACK, free_port
from baton_core.rpc import open_channel
from baton_core.settings import Settings
from baton_gateway.store.records import RedisStore
from baton_proto.v1.worker_pb2 import StatusRequest
from baton_proto.v1.worker_pb2_grpc import WorkerStub
from tests.gateway.harness import gateway
from tests.mesh.local import started
from tests.support.brokers import Broker, nats_broker, redis_broker
from tests.support.checkpoints import random_prompt
from tests.support.workers import Pair, generation

SERVICES = [
    *(f"baton.v1.{name}" for name in ("Gateway", "Worker", "Decode", "Prefill")),
    *("grpc.health.v1.Health", "grpc.reflection.v1alpha.ServerReflection"),
]
PROMPT = {"prompt": random_prompt(30), "baton": {}}


@pytest.fixture
def pem(tmp_path):
    authority = trustme.CA()
    leaf = authority.issue_cert("baton", LOOPBACK)
    blobs = {"ca": authority.cert_pem, "cert": leaf.cert_chain_pems[0], "key": leaf.private_key_pem}
    blobs["other_ca"] = trustme.CA().cert_pem
    for name, blob in blobs.items():
        blob.write_to_path(tmp_path / name)
    return SimpleNamespace(**{name: tmp_path / name for name in blobs})


async def served_methods(address, metadata):
    """Every method that does anything but refuse the caller."""
    served = []
    async with open_channel(address) as channel:
        for service in map(descriptor_pool.Default().FindServiceByName, SERVICES):
            for method in service.methods:
                call = channel.unary_unary(f"/{service.full_name}/{method.name}")
                try:
                    await call(b"", metadata=metadata, timeout=10)
                except grpc.aio.AioRpcError as error:
                    if error.code() is grpc.StatusCode.UNAUTHENTICATED:
                        continue
                served.append(method.name)
    return served


@pytest.mark.parametrize("wrong", [None, "", "Bearer", "Bearer ke", "Bearer key2", "Basic key"])
async def test_no_port_serves_a_caller_without_the_key(wrong):
    headers, port = {} if wrong is None else {"authorization": wrong}, free_port()
    async with (
        started("decode", "prefill", api_key="key") as workers,
        gateway(*workers, api_key="key", grpc_port=port) as http,
    ):
        reply = await http.post("/v1/completions", json=PROMPT)
        assert reply.json()["choices"][0]["baton"]["handed_off_tokens"]
        paths = (await http.get("/openapi.json")).json()["paths"]
        routes = [(method, path) for path in paths for method in paths[path]]
        routes += [("get", "/openapi.json"), ("get", "/health/"), ("options", "/nowhere")]
        del http.headers["authorization"]
        for method, path in routes:
            reply = await http.request(method, path, headers=headers, json=PROMPT)
            assert reply.status_code == (200 if path in ("/health", "/health_generate") else 401), (
                path
            )
        for address in [f"{LOOPBACK}:{port}", *(worker.status.address for worker in workers)]:
            assert await served_methods(address, tuple(headers.items())) == ["Check"]


async def test_any_key_opens_the_gateway_but_only_the_secret_opens_a_worker():
    flags = {"api_key": "one two", "mesh_secret": "secret"}
    async with started("decode", **flags) as (worker,), gateway(worker, **flags) as http:
        del http.headers["authorization"]
        for headers, status in [
            ({"authorization": "bearer two"}, 200),
            ({"x-api-key": "one"}, 200),
            ({"authorization": "Bearer secret"}, 401),
        ]:
            assert (await http.get("/v1/models", headers=headers)).status_code == status
        key = (("authorization", "Bearer one"),)
        assert await served_methods(worker.status.address, key) == ["Check"]


async def test_no_page_goes_to_a_rank_that_cannot_show_the_secret(caplog):
    """Its gRPC calls carry the secret, but the end that meets at the rendezvous has another."""

    class Impostor(Trust):
        def sign(self, name):
            return Trust("guess").sign(name)

    async with started("decode", "prefill", mesh_secret="secret") as (decode, prefill):
        prefill.endpoint.trust = Impostor("secret")
        reply = await Pair(prefill, decode).generate(generation(random_prompt(30)))
        assert len(reply.tokens) == 8
        assert decode.status.kv_bytes_received == 0
    assert "does not know the mesh secret" in caplog.text


async def test_tls_covers_every_grpc_port(pem):
    flags, port = {"tls_cert": pem.cert, "tls_key": pem.key, "tls_ca": pem.ca}, free_port()
    async with (
        started("decode", "prefill", **flags) as workers,
        gateway(*workers, grpc_port=port, **flags) as http,
    ):
        reply = await http.post("/v1/completions", json=PROMPT)
        assert reply.json()["choices"][0]["baton"]["handed_off_tokens"]
        for address in [f"{LOOPBACK}:{port}", *(worker.status.address for worker in workers)]:
            async with open_channel(address) as channel:
                with pytest.raises(grpc.aio.AioRpcError, match="UNAVAILABLE"):
                    await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        for doubt in ({"tls_ca": pem.other_ca}, {"tls_server_name": "other"}):
            tls = Trust.of(Settings.load(**flags | doubt)).tls
            async with open_channel(workers[0].status.address, tls) as channel:
                with pytest.raises(grpc.aio.AioRpcError, match="UNAVAILABLE"):
                    await WorkerStub(channel).Status(StatusRequest())


def test_a_key_that_is_not_the_certificates_is_named(pem):
    with pytest.raises(StartupError, match="--tls-key"):
        Trust.of(Settings.load(tls_cert=pem.ca, tls_key=pem.key))


async def test_brokers_take_credentials_and_tls(pem, monkeypatch):
    nats = nats_broker(
        *("--user", "me", "--pass", "p@ss", "--tls", "--tlscert", pem.cert, "--tlskey", pem.key)
    )
    redis = redis_broker(
        *("--requirepass", "p@ss", "--tls-port", str(tls_port := free_port())),
        *("--tls-cert-file", pem.cert, "--tls-key-file", pem.key, "--tls-auth-clients", "no"),
    )
    flags = {
        "nats_url": f"tls://me:p%40ss@{LOOPBACK}:{nats.port}",
        "redis_url": f"rediss://:p%40ss@{LOOPBACK}:{tls_port}",
        "broker_ca": pem.ca,
    }
    monkeypatch.setattr("baton_gateway.sessions._TIMEOUT_SECONDS", 30)
    with nats, redis:
        async with started("decode", **flags) as workers, gateway(*workers, **flags) as http:
            await http.post("/v1/completions", json=PROMPT, headers={"x-session-id": "s"})
            assert (await http.get("/v1/sessions/s")).json()["turns"] == 1
        monkeypatch.setattr("baton_core.bus._CONNECT_SECONDS", 1.5)
        wrong_password = {
            name: url.replace("p%40ss", "hunter2")
            for name, url in flags.items()
            if name.endswith("url")
        }
        for wrong in (wrong_password, {"broker_ca": pem.other_ca}):
            settings = Settings.load(**flags | wrong)
            for connect in (Bus(settings).open, RedisStore(settings).start):
                with pytest.raises(StartupError, match=r"(?i)auth|password|certificate") as refusal:
                    await connect()
                assert "hunter2" not in str(refusal.value) and "p%40ss" not in str(refusal.value)


async def test_tls_covers_sentinels_and_their_primary(pem, tmp_path):
    ports = {name: str(free_port()) for name in ("primary", "sentinel")}
    tls = "--tls-cert-file", pem.cert, "--tls-key-file", pem.key, "--tls-ca-cert-file", pem.ca
    tls += "--tls-auth-clients", "no", "--tls-replication", "yes", "--tls-port"
    config = tmp_path / "sentinel.conf"
    config.write_text(f"bind {LOOPBACK}\nsentinel monitor baton {LOOPBACK} {ports['primary']} 1\n")
    url = f"rediss+sentinel://{LOOPBACK}:{ports['sentinel']}/baton"
    with (
        redis_broker(*tls, ports["primary"]),
        Broker("redis", config, "--sentinel", *tls, ports["sentinel"]),
    ):
        store = RedisStore(Settings.load(redis_url=url, broker_ca=pem.ca))
        await store.start()
        assert await store.swap("a", "b", None, b"{}")
        await store.close()
        with pytest.raises(StartupError, match="certificate"):
            await RedisStore(Settings.load(redis_url=url, broker_ca=pem.other_ca)).start()


@pytest.mark.parametrize(
    ("host", "key", "warns"),
    [("0.0.0.0", None, True), ("::", None, True), ("0.0.0.0", "k", False), (LOOPBACK, None, False)],
)
def test_listening_beyond_loopback_without_a_key_warns(host, key, warns, caplog):
    with caplog.at_level(logging.WARNING):
        warn_if_exposed(host, key, "--api-key")
    assert ("without --api-key" in caplog.text) == warns
