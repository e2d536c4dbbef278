import pytest
from anthropic import AsyncAnthropic
from openai import AsyncOpenAI

from tests.gateway.harness import ScriptedWorker, gateway
from tests.gateway.open_responses import responses_written  # noqa: F401 (an autouse fixture)


@pytest.fixture(autouse=True)
def patient_sessions(monkeypatch):
    """A busy test machine must not pass for a slow Redis."""
    monkeypatch.setattr("baton_gateway.sessions._TIMEOUT_SECONDS", 30)


@pytest.fixture
async def start_worker():
    started = []

    async def start(name, port=0, **options):
        started.append(await ScriptedWorker(name, **options).start(port))
        return started[-1]

    yield start
    for worker in started:
        await worker.stop()


@pytest.fixture
async def worker(start_worker):
    return await start_worker("decode-0")


@pytest.fixture
async def http(worker):
    async with gateway(worker) as client:
        yield client


@pytest.fixture
async def openai(http):
    async with AsyncOpenAI(
        base_url=str(http.base_url.join("/v1")),
        api_key="none",
        max_retries=0,
        _strict_response_validation=True,
    ) as client:
        yield client


@pytest.fixture
async def anthropic(http):
    async with AsyncAnthropic(
        base_url=str(http.base_url), api_key="none", max_retries=0, _strict_response_validation=True
    ) as client:
        yield client
