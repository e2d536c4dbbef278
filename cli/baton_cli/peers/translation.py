"""What the flags of one command line ask for, gathered before any setting is validated."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from baton_core.layout import Role
from baton_core.settings import Settings

Formula = Callable[[Settings], Any]


@dataclass
class PeerLayout:
    """The flags that make a layout only together."""

    dp_size: int | None = None
    dp_flag: str = ""  # its spelling tells whose meaning it has
    attn_dp_size: int = 1
    prefill_cp_size: int = 1
    local_dp_size: int | None = None
    first_dp_rank: int = 0
    host: str | None = None
    port: int | None = None
    is_headless: bool = False


@dataclass
class Translation:
    command: str
    flag: str = ""  # the one that is being translated
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)  # the flag that gave each setting
    formulas: dict[str, Formula] = field(default_factory=dict)
    amendments: list[tuple[str, str, Formula]] = field(default_factory=list)
    checks: list[tuple[str, Formula]] = field(default_factory=list)
    layout: PeerLayout = field(default_factory=PeerLayout)
    role: Role | None = None
    environment: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    # Settings that were worked out from the layout, and so would change with it.
    implied: list[str] = field(default_factory=list)

    def set(self, name: str, value: Any) -> None:
        self.formulas.pop(name, None)
        self.values[name] = value
        self.origins[name] = self.flag

    def derive(self, name: str, formula: Formula) -> None:
        """As `set`, for a value that depends on other settings."""
        self.values.pop(name, None)
        self.formulas[name] = formula
        self.origins[name] = self.flag

    def amend(self, name: str, formula: Formula) -> None:
        """Change what the other flags make of a setting, wherever they stand in the line."""
        self.amendments.append((name, self.flag, formula))

    def check(self, check: Formula) -> None:
        """Run it once the settings are known. It refuses the flag with a ValueError."""
        self.checks.append((self.flag, check))

    def note(self, text: str) -> None:
        self.notices.append(f"{self.flag} {text}")

    def given(self, name: str) -> Any:
        """A setting's value so far, from a flag or else from its variable. None if it has none."""
        return self.values.get(name, os.environ.get(f"BATON_{name.upper()}") or None)
