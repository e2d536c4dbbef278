"""The one report. It has a section for each stage, so a stage that runs alone keeps the others."""

import re
from datetime import UTC, datetime
from pathlib import Path

from tools.gpu_check.stages import Result

_RULE = "#" * 100
_SECTION = re.compile(rf"^{_RULE}\n(Stage (\d+),.*?)(?=^{_RULE}\n|\Z)", re.M | re.S)


def headline(number: int, title: str, result: Result) -> str:
    return f"Stage {number}, {title}: {result.verdict} in {result.seconds:.0f} s"


def add_to_report(path: Path, number: int, title: str, machine: str, result: Result) -> None:
    earlier = path.read_text(encoding="utf-8") if path.exists() else ""
    sections = {int(stage): text for text, stage in _SECTION.findall(earlier)}
    sections[number] = (
        f"{headline(number, title, result)}\n"
        f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC; {machine}\n\n{result.output}\n"
    )
    texts = [text for _, text in sorted(sections.items())]
    summary = "".join(text.splitlines(keepends=True)[0] for text in texts)
    path.write_text(f"{_RULE}\n".join([f"{summary}\n", *texts]), encoding="utf-8")
