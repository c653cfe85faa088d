"""What a file of weights records of the run that made it."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).parents[2]


def commit() -> str | None:
    """That of the checkout which vin runs from, ending in ``-dirty`` if files were changed. None if it is installed."""
    if not (_ROOT / ".git").exists():
        return None
    command = "git", "-C", str(_ROOT), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def without_folders(value: Any) -> Any:
    """Settings with each path cut down to its last name, since weights are handed on to others."""
    if isinstance(value, Mapping):
        return {key: without_folders(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [without_folders(x) for x in value]
    if isinstance(value, str) and (os.path.isabs(path := os.path.expanduser(value)) or os.path.exists(path)):
        return os.path.basename(os.path.abspath(path))
    return value
