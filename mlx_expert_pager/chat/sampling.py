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
        found = {k: config[k] for k in (*_FILTERS, *_PENALTIES) if config.get(k) is not None}
        if found.get("top_k") == -1:  # vLLM's way to say "all".
            del found["top_k"]
        Request.of(**found)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError, UsageError) as error:
        report.warn(f"The sampling settings in {path} are not used: {error}")
        return {}
    if config.get("do_sample") is False:
        return found | {"temperature": 0.0}
    samples = config.get("do_sample") or found.keys() & set(_FILTERS)
    return ({"temperature": 1.0} if samples else {}) | found
