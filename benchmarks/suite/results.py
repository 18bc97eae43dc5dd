"""The JSON file that holds every benchmark's figures, one part under each key."""

import json
import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

Results = dict[str, Any]


def load(file: Path) -> Results:
    results: Results = json.loads(file.read_text()) if file.exists() else {}
    return results


def record(file: Path, part: str, figures: dict[str, Any], **settings: Any) -> None:
    """Stores one part with how it was measured, and keeps the others. The file is replaced in one step."""
    results = load(file)
    results[part] = {"machine": describe_machine(), "settings": settings, "figures": figures}
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_suffix(".draft")
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(file)


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return (
        f"{os.cpu_count()} cores of {next(models, platform.machine())}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Linux {platform.release().partition('-')[0]}, "
        f"Python {'.'.join(platform.python_version_tuple()[:2])}, torch {version('torch')}"
    )
