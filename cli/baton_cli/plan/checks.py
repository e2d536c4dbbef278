"""What `baton serve` would refuse at start-up, apart from a layout that does not fit."""

from pathlib import Path

from baton_core.access import Trust
from baton_core.bus import Bus
from baton_core.checkpoint import read_served_config, tiktoken_model
from baton_core.settings import Settings
from baton_engine.ranks.loading import reading_threads
from baton_gateway.generation_config import GenerationConfig
from baton_gateway.service import check
from baton_gateway.store.records import RedisStore
from baton_gateway.tenants.keys import Keys


def check_start(settings: Settings, folder: Path, *, with_gateway: bool) -> None:
    """As far as the folder allows, since a plan needs only config.json. Nothing is connected to."""
    reading_threads(settings)
    Trust.of(settings)
    if settings.nats_url:
        Bus(settings)
    if not with_gateway:
        return
    Keys(settings)
    if settings.redis_url:
        RedisStore(settings)
    if any((folder / name).exists() for name in ("tokenizer.json", tiktoken_model.FILE)):
        check(settings.changed(model_path=str(folder)))
    else:
        GenerationConfig(folder, read_served_config(folder)["vocab_size"])
