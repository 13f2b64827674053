"""What release 3666ecb wrote and exported, kept in data/released.

Running this file rewrites that folder, so run it only with that commit first on PYTHONPATH. The
models have random weights, and are as small as each kind of cache allows.
"""

import dataclasses
import inspect
import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import click

FOLDER = Path(__file__).parent / "data" / "released"
MODELS = {"attention": "qwen3_moe", "hybrid": "qwen3_5_moe", "windowed": "gpt_oss"}
# Each is a model and its --kv-bits.
CONVERSATIONS = [("attention", None), ("attention", 8), ("hybrid", None), ("windowed", None)]


def parameters(function):
    """Name, kind and default of each, in order."""
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, "" if p.default is p.empty else repr(p.default)] for p in found]


def exports():
    """Every exported callable and public method with its parameters, and each class's members."""
    import mlx_expert_pager
    import shard_tools

    found = {}
    for package in (mlx_expert_pager, shard_tools):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            if not inspect.isclass(value):
                found[path] = parameters(value)
                continue
            found[path] = parameters(value) if inspect.isfunction(value.__init__) else []
            found |= {f"{path} is a {base.__name__}": [] for base in value.__mro__[1:]}
            for member, attribute in inspect.getmembers(value):
                if not member.startswith("_"):
                    method = inspect.isfunction(attribute)
                    found[f"{path}.{member}"] = parameters(attribute) if method else []
    return found


def flags(command, name="mep"):
    """Each command's arguments in order, and its options with whether they take a value."""
    arguments = [p.name for p in command.params if isinstance(p, click.Argument)]
    options = [p for p in command.params if isinstance(p, click.Option)]
    spellings = {s: not p.is_flag for p in options for s in (*p.opts, *p.secondary_opts)}
    found = {name: {"arguments": arguments, "options": spellings}}
    for child_name, child in getattr(command, "commands", {}).items():
        found |= flags(child, f"{name} {child_name}")
    return found


def keys(value, path=""):
    """The dotted path of every key in a JSON value."""
    if isinstance(value, list):
        return {key for item in value for key in keys(item, path)}
    if not isinstance(value, dict):
        return {path}
    return {key for name, item in value.items() for key in keys(item, f"{path}.{name}")}


def json_commands(model, trace):
    short = ["--prompt-tokens", 4, "--tokens", 2, "--warm-up", 1, "--read-rate", "1GB"]
    return {
        "run": ["run", model, "Hi", "--resident", 0.5, "--max-tokens", 2],
        "plan": ["plan", model, "--read-rate", "1GB"],
        "simulate": ["simulate", trace, "--resident", 0.5],
        "bench": ["bench", model, "--resident", 0.5, *short],
        "eval": ["eval", model, "--against", model, "--task", "math", "--tokens", 4],
        "cache": ["cache"],
    }


def route_keys(session):
    """The keys of each route's answer, or for /metrics the series."""
    import re

    from starlette.testclient import TestClient

    from mlx_expert_pager.server.app import Server

    chat = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    chat["temperature"] = 0
    posts = ("/v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens")
    bodies = dict.fromkeys(posts, chat) | {"/v1/completions": {"prompt": "Hi", "temperature": 0}}
    client, found = TestClient(Server(session), "http://127.0.0.1"), {}
    for path, body in bodies.items():
        found[f"POST {path}"] = keys(client.post(path, json=body).raise_for_status().json())
        found[f"POST {path}, refused"] = keys(client.post(path, json={}).json())
    for path in ("/v1/models", "/v1/models/attention", "/health"):
        found[f"GET {path}"] = keys(client.get(path).raise_for_status().json())
    found["GET /metrics"] = set(re.findall(r"^mep_\w+", client.get("/metrics").text, re.M))
    return {route: sorted(names) for route, names in found.items()}


def write(root):
    import fake_hub

    hub = fake_hub.Hub()
    os.environ.update(MEP_HOME=str(root / "home"), HF_ENDPOINT=hub.url, HF_HOME=str(root / "hf"))
    import tiny
    from click.testing import CliRunner
    from mlx_expert_pager.agent.request import Request
    from mlx_expert_pager.runtime.options import Options, save_tuning
    from mlx_expert_pager.runtime.planning import Candidate

    import mlx_expert_pager as mep
    import shard_tools
    from mlx_expert_pager.cli.main import main

    sizes = dict(num_hidden_layers=2, num_experts=4, num_local_experts=4, vocab_size=260)
    sizes["layer_types"] = tiny.WINDOWS[:2]
    for name, family in MODELS.items():
        stock = tiny.make(root / "stock" / name, family, **sizes)
        shard_tools.shard(stock, root / name, experts_per_shard=1 if name == "attention" else 3)
    facts = {"conversations": {}}
    for name, kv_bits in CONVERSATIONS:
        with mep.Session(root / name, resident=0.5, kv_bits=kv_bits, task="code") as session:
            session.chat("Tell me about rivers", max_tokens=4)
            session.save(root / f"{name}-{kv_bits}.safetensors")
            messages, reply = session.messages, session.chat("More", max_tokens=4)
        facts["conversations"][f"{name}-{kv_bits}"] = {
            "messages": messages,
            "cached_tokens": reply.stats.cached_tokens,
            "next_tokens": reply.tokens,
        }
    model = root / "attention"
    with mep.Session(model, resident=0.5, trace=root / "trace.npz", task="math") as session:
        facts["reply_stats"] = sorted(vars(session.chat("Two and two?", max_tokens=12).stats))
        facts["stats"] = sorted(vars(session.stats()))
    save_tuning(Candidate(model, Options()).key, {"readers": 3, "pool_scale": 0.85})
    for source in ("attention", "stock/attention"):
        name = hub.add(f"org/{source.replace('/', '-')}", root / source)
        CliRunner().invoke(main, ["pull", name], catch_exceptions=False)
    facts["profile"] = Candidate(model, Options()).profiles().counts.tokens
    simulate = json_commands(model, root / "trace.npz")["simulate"]
    facts["simulation"] = json.loads(
        CliRunner().invoke(main, [*map(str, simulate), "--json"]).stdout
    )

    def anonymous(entry):
        entry.uname = entry.gname = ""
        return entry

    FOLDER.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(root / "hf", ignore_errors=True)
    with tarfile.open(FOLDER / "files.tar.xz", "w:xz") as archive:
        for path in sorted(root.iterdir()):
            archive.add(path, path.name, filter=anonymous)

    facts["json"] = {}
    for name, args in json_commands(model, root / "trace.npz").items():
        result = CliRunner().invoke(main, [*map(str, args), "--json"], catch_exceptions=False)
        facts["json"][name] = sorted(keys(json.loads(result.stdout)))
    with mep.Session(model, resident=0.5) as session:
        facts["routes"] = route_keys(session)
    facts["exports"], facts["flags"] = exports(), flags(main)
    for kind in (Options, Request):
        facts[kind.__name__.lower()] = {f.name: f.default for f in dataclasses.fields(kind)}
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in facts.items()]
    (FOLDER / "facts.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        write(Path(temporary))
