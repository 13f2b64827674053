"""How each coding agent is pointed at a server: by flags and the environment, not its files."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

KEY = "MEP_API_KEY"
PATIENCE_MS = 3_600_000  # A long prompt can take many minutes to read from a slow disk.


@dataclass(frozen=True)
class Target:
    url: str
    model: str
    context: int
    sees: bool  # Whether the model takes pictures.
    api_key: str | None = None
    defaults: dict[str, Any] = field(default_factory=dict)  # The server's, as request options.

    @property
    def longest_reply(self) -> int:
        """Clients keep this much of the context free."""
        wanted = self.defaults.get("max_tokens") or min(self.context // 8, 16384)
        return min(wanted, self.context // 2)


@dataclass(frozen=True)
class Settings:
    environment: dict[str, str]
    arguments: list[str]


def _claude(target: Target) -> Settings:
    roles = [f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("FABLE", "OPUS", "SONNET", "HAIKU")]
    # It would send the conversation elsewhere if its own settings said so, and they outrank the
    # environment. A flag outranks both, but any process can read one, so the key isn't there.
    destination = {"ANTHROPIC_BASE_URL": target.url}
    clouds = ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD")
    destination |= {f"CLAUDE_CODE_USE_{cloud}": "0" for cloud in clouds}
    environment = {
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_AUTH_TOKEN": target.api_key or "none",
        "ANTHROPIC_API_KEY": "",
        **dict.fromkeys(["ANTHROPIC_MODEL", *roles, "CLAUDE_CODE_SUBAGENT_MODEL"], target.model),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.longest_reply),
        **dict.fromkeys(["API_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS"], str(PATIENCE_MS)),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    # It asks for thinking and a high effort by itself, which would outrank the server's defaults.
    effort = target.defaults.get("reasoning_effort")
    if no_thinking := (target.defaults.get("thinking") is False or effort == "none"):
        environment["MAX_THINKING_TOKENS"] = "0"
    if no_thinking or effort:
        environment["CLAUDE_CODE_EFFORT_LEVEL"] = "unset"
    return Settings(environment, ["--settings", json.dumps({"env": destination})])


def _codex(target: Target) -> Settings:
    provider = {
        "name": "mep",
        "base_url": f"{target.url}/v1",
        "wire_api": "responses",
        "stream_idle_timeout_ms": PATIENCE_MS,
        # Codex always says `store: false`, and its instructions would be read at every launch.
        "http_headers.x-mep-prompt-cache": "on",
        **({"env_key": KEY} if target.api_key else {}),
    }
    values = {
        "model_provider": "mep",
        **{f"model_providers.mep.{name}": value for name, value in provider.items()},
        "model": target.model,
        "model_context_window": target.context,
        "model_auto_compact_token_limit": target.context - target.longest_reply,
        "web_search": "disabled",
    }
    # A JSON string or number is TOML too.
    pairs = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in values.items())
    environment = {KEY: target.api_key} if target.api_key else {}
    return Settings(environment, [word for pair in pairs for word in ("-c", pair)])


def _opencode(target: Target) -> Settings:
    model = {
        "name": target.model,
        "tool_call": True,
        "reasoning": True,
        "modalities": {"input": ["text", *["image"] * target.sees], "output": ["text"]},
        "interleaved": {"field": "reasoning_content"},
        "limit": {"context": target.context, "output": target.longest_reply},
    }
    options = {"baseURL": f"{target.url}/v1", "timeout": PATIENCE_MS}
    options |= {"apiKey": f"{{env:{KEY}}}"} if target.api_key else {}
    provider = {"npm": "@ai-sdk/openai-compatible", "name": "mep", "options": options}
    config = {
        **dict.fromkeys(["model", "small_model"], f"mep/{target.model}"),
        "provider": {"mep": provider | {"models": {target.model: model}}},
    }
    environment = {KEY: target.api_key} if target.api_key else {}
    return Settings(environment | {"OPENCODE_CONFIG_CONTENT": json.dumps(config)}, [])


@dataclass(frozen=True)
class Client:
    package: str  # On npm.
    settings: Callable[[Target], Settings]


CLIENTS = {
    "claude": Client("@anthropic-ai/claude-code", _claude),
    "codex": Client("@openai/codex", _codex),
    "opencode": Client("opencode-ai", _opencode),
}
