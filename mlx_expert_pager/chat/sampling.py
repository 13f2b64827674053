"""The sampling that a model's makers ask for."""

import json
from pathlib import Path
from typing import Any

from shard_tools import report

from ..errors import UsageError
from .request import Request

_FILTERS = ("temperature", "top_p", "top_k", "min_p")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")


def model_sampling(folder: Path) -> dict[str, Any]:
    """Request options from its generation_config.json. Empty if that says nothing of sampling."""
    path = folder / "generation_config.json"
    try:
        config = dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError) as error:
        report.warn(f"The sampling settings in {path} are not used: {error}")
        return {}
    given = {k: config[k] for k in (*_FILTERS, *_PENALTIES) if config.get(k) is not None}
    if given.get("top_k") == -1:  # vLLM's way to say "all".
        del given["top_k"]
    found = {}
    for name, value in given.items():
        try:
            Request.of(**{name: value})
            found[name] = value
        except UsageError as error:
            report.warn(f"A setting in {path} is not used: {error}")
    if config.get("do_sample") is False:
        return found | {"temperature": 0.0}
    samples = config.get("do_sample") or given.keys() & set(_FILTERS)
    return ({"temperature": 1.0} if samples else {}) | found
