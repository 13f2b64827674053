"""The settings that `mep tune` found, for each model on this machine."""

from pathlib import Path
from typing import Any

from shard_tools.files import data_home, read_state, write_json


def load_tuning(key: str) -> dict[str, Any]:
    return (read_state(_path(key)) or {}).get("settings", {})


def save_tuning(key: str, settings: dict[str, Any]) -> None:
    """Settings that it leaves out keep what an earlier search found."""
    write_json(_path(key), {"version": 1, "settings": load_tuning(key) | settings})


def _path(key: str) -> Path:
    return data_home() / "tuned" / f"{key}.json"
