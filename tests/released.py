"""Has a release write every kind of file that it stores, into data/released.

    PYTHONPATH=CHECKOUT:CHECKOUT/tests python -P tests/released.py d91f6c2

CHECKOUT holds that commit, so the imports below are the release's and don't follow renames. The
models have random weights, and are as small as each kind of cache allows.
"""

import dataclasses
import json
import os
import re
import shutil
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

FOLDER = Path(__file__).parent / "data" / "released"
MODELS = ("attention", "hybrid", "windowed")
# Each is a model and its --kv-bits.
CONVERSATIONS = [("attention", None), ("attention", 8), ("hybrid", None), ("windowed", None)]
LONG_PROMPT = "Rivers run to the sea. " * 4
PRIVATE_TASK = "acme-merger"


def mep_command(*args, stdin=None):
    from click.testing import CliRunner

    from mlx_expert_pager.cli.main import main

    result = CliRunner().invoke(main, list(map(str, args)), stdin, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def write_checkpoints(stock):
    import tiny

    from shard_tools import mlxlm

    rounded = tiny.FAMILIES["gpt_oss"]["rope_scaling"] | {"truncate": True}
    for name, family, changes in (
        ("attention", "qwen3_moe", {}),
        ("hybrid", "qwen3_5_moe", {}),
        ("windowed", "gpt_oss", {"layer_types": tiny.WINDOWS[:2], "rope_scaling": rounded}),
        ("misread", "qwen3_moe", {"rope_scaling": tiny.yarn(4.0, 8192)}),  # It ignored YaRN.
        ("unquantised", "qwen3_moe", {"bits": None, "num_hidden_layers": 1}),
    ):
        sizes = dict(num_hidden_layers=2, num_experts=4, num_local_experts=4, vocab_size=260)
        path = tiny.make(stock / name, family, **sizes | changes) / "config.json"
        config = json.loads(path.read_text())
        if family not in tiny.NESTED:  # Without the keys that are there for other families.
            own = {field.name for field in dataclasses.fields(mlxlm.utils._get_classes(config)[1])}
            own |= {"quantization", "quantization_config", "max_position_embeddings"}
            path.write_text(json.dumps({key: config[key] for key in config if key in own}))


def write_conversations(root):
    import mlx_expert_pager as mep

    facts = {}
    for name, kv_bits in [*CONVERSATIONS, ("attention", 4), ("misread", None)]:
        options = dict(resident=0.5, kv_bits=kv_bits, task="code", kernels="mlx")
        with mep.Session(root / name, **options) as session:
            session.chat("Tell me about rivers", max_tokens=4)
            session.save(root / f"{name}-{kv_bits}.safetensors")
            messages, reply = session.messages, session.chat("More", max_tokens=4)
        facts[f"{name}-{kv_bits}"] = {
            "messages": messages,
            "cached_tokens": reply.stats.cached_tokens,
            "next_tokens": reply.tokens,
        }
    return facts


def write_prompt_cache(root):
    import mlx_expert_pager as mep

    facts = {"packages": {name: version(name) for name in ("mlx", "mlx-lm", "mlx-expert-pager")}}
    for name in ("attention", "hybrid", "misread"):
        for _ in ("write", "read"):
            options = dict(resident=0.5, kernels="mlx", prompt_cache="10MB", learn=False)
            with mep.Session(root / name, **options) as session:
                reply = session.chat(LONG_PROMPT, max_tokens=4)
                facts["hardware"] = session.runtime.backend.describe()
        facts[name] = {"cached_tokens": reply.stats.cached_tokens, "tokens": reply.tokens}
    return facts


def documented_flags(page):
    """Each command's options in docs/commands.md, with whether they take a value."""
    found = {}
    for command, text in re.findall(r"^## (mep.*)\n+```text\n([^\0]*?)\n```", page, re.M):
        lines = re.findall(r"^  (-[\w-]+(?:(?:, | / )-[\w-]+)*)( \S)?", text, re.M)
        found[command] = {
            flag: bool(value) for flags, value in lines for flag in re.split(", | / ", flags)
        }
    return found


def write(root):
    import fake_hub

    hub = fake_hub.Hub()
    os.environ.update(MEP_HOME=str(root / "home"), HF_ENDPOINT=hub.url, HF_HOME=str(root / "hf"))
    import mlx_expert_pager as mep
    import shard_tools
    from mlx_expert_pager.model.spec import ModelSpec
    from mlx_expert_pager.options import Options
    from mlx_expert_pager.storage.tuning import save_tuning

    write_checkpoints(stock := root / "stock")
    for name in (*MODELS, "misread"):
        shard_tools.shard(stock / name, root / name, None, 1 if name == "attention" else 3)
    facts = {"conversations": write_conversations(root), "prompt_cache": write_prompt_cache(root)}

    model = root / "attention"
    with mep.Session(model, resident=0.5, trace=root / "trace.npz", task="math") as session:
        session.chat("Two and two?", max_tokens=12)
    simulated = mep_command("simulate", root / "trace.npz", "--resident", 0.5, "--json")
    facts["simulation"] = json.loads(simulated)
    facts["profile"] = ModelSpec(model, Options()).profiles().counts.tokens
    save_tuning(ModelSpec(model, Options()).key, {"readers": 3, "pool_scale": 0.85})

    for source in ("attention", "stock/attention"):
        mep_command("pull", hub.add(f"org/{source.replace('/', '-')}", root / source))
    # A file on the hub is known by its contents, so what is made from one is the same everywhere.
    (stock / "unquantised" / "notes.txt").write_text("The merger is on Friday.")
    original = hub.add("org/unquantised", stock / "unquantised")
    chat = ["--bits", 4, "--resident", 0.5, "--task", PRIVATE_TASK, "--max-tokens", 4]
    mep_command("chat", original, *chat, stdin="Is it a secret?\n")
    facts["last_chat"] = json.loads((root / "home/data/last-chat.json").read_text())["messages"]
    mep_command("shard", original, "--bits", 4, "-o", root / "private")
    mep_command("shard", original, "--bits", 4, "--bake", PRIVATE_TASK, "-o", root / "baked")

    commands = Path(mep.__file__).parents[1] / "docs" / "commands.md"
    facts["flags"] = documented_flags(commands.read_text())
    shutil.rmtree(root / "hf")
    return facts


def anonymous(entry):
    entry.uname = entry.gname = ""
    return entry


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        lines = [f"{json.dumps(k)}: {json.dumps(v)}" for k, v in write(Path(temporary)).items()]
        with tarfile.open(FOLDER / f"{sys.argv[1]}.tar.xz", "w:xz") as archive:
            for path in sorted(Path(temporary).iterdir()):
                archive.add(path, path.name, filter=anonymous)
    (FOLDER / f"{sys.argv[1]}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
