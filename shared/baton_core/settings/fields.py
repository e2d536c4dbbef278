"""What the sections of the settings are made of."""

from typing import Annotated, Any

from pydantic import Field
from pydantic_settings import BaseSettings, SettingsConfigDict

Count = Annotated[int, Field(ge=1)]
Port = Annotated[int, Field(ge=0, le=65535)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def setting(default: Any, description: str, *aliases: str) -> Any:
    return Field(default, description=description, json_schema_extra={"aliases": list(aliases)})


class Section(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="BATON_", env_ignore_empty=True, frozen=True, protected_namespaces=()
    )
