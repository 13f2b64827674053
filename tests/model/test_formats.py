"""Checkpoints as publishers release them: the right logits, or a refusal by name."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
import tiny
from mlx.utils import tree_flatten
from test_exactness import ORIGINALS, torch_convs, unstack

import mlx_expert_pager as mep
import shard_tools
from mlx_expert_pager.model.forward import runtime_of
from shard_tools.formats.arrays import as_bytes, spec_of
from shard_tools.formats.tensorfile import Spec, make_header
from shard_tools.sources.folder import parse_name
from shard_tools.sources.quantized import _scheme

WEIGHTS = "model-00002-of-00003.safetensors"


def original(family):
    """A float32 model in its publisher's layout, with a tensor for each expert."""
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128 + 64 * (family == "qwen3_5_moe")}
    if not tiny.EXACT:
        sizes["moe_intermediate_size"] += 128  # More than one group: see tiny.WIDTH.
    sizes |= {"num_hidden_layers": 2, "hybrid_override_pattern": "M*E"}
    model, config = tiny.build(family, mx.float32, **sizes)
    weights = dict(tree_flatten(model.parameters()))
    if family == "deepseek_v3":
        for key in [key for key in weights if key.endswith("embed_q.weight")]:
            halves = [
                weights.pop(key).swapaxes(1, 2),
                weights.pop(key.replace("embed_q", "unembed_out")),
            ]
            weights[key.replace("embed_q", "kv_b_proj")] = mx.concatenate(halves, 1).flatten(0, 1)
    names = {"fc1": "up_proj", "fc2": "down_proj"}
    weights = torch_convs(unstack(weights, ".switch_mlp.", ".experts.", names))
    return config | {"torch_dtype": "float32"}, weights


def is_projection(name, array):
    return (
        array.ndim == 2 and name.endswith("_proj.weight") and array.shape[1] % 128 == 0
    ) or ".experts." in name


def save(folder, config, weights):
    """Bytes are FP8, which MLX would save as integers."""
    tiny.save(folder, config, {"placeholder": mx.zeros(1)})
    specs = [spec_of(*pair) for pair in weights.items()]
    specs = [Spec(s.name, "F8_E4M3", s.shape) if s.dtype == "U8" else s for s in specs]
    data = [make_header(specs), *(as_bytes(array) for array in weights.values())]
    (folder / "model.safetensors").write_bytes(b"".join(data))
    return folder


def fp8(name, array, block, suffix):
    """The stored tensors, and the values that they stand for."""
    rows, width = (b or n for b, n in zip(block, array.shape))
    counts = -(-array.shape[0] // rows), -(-array.shape[1] // width)
    scales = np.random.default_rng(0).uniform(0.002, 0.004, counts).astype(np.float32)
    each = mx.array(scales.repeat(rows, 0).repeat(width, 1)[: array.shape[0], : array.shape[1]])
    stored = mx.to_fp8(array / each)
    return {name: stored, name + suffix: mx.array(scales)}, mx.from_fp8(stored, mx.float32) * each


def pack(values, bits):
    planes = (values[..., None] >> np.arange(bits) & 1).astype(np.uint8).reshape(len(values), -1)
    return np.packbits(planes, axis=-1, bitorder="little").view(np.int32)


def integers(name, array, bits, group, symmetric=True, shuffled=False):
    dice, (rows, width) = np.random.default_rng(0), array.shape
    group = group or width
    order = np.arange(width) // group
    order = dice.permutation(order) if shuffled else order
    scales = dice.uniform(0.6, 0.8, (rows, width // group)).astype(np.float32) / 2**bits
    zeros = np.full(scales.shape, 2 ** (bits - 1)) + (
        0 if symmetric else dice.integers(-2, 2, scales.shape)
    )
    codes = np.clip(
        np.rint(np.array(array) / scales[:, order]) + zeros[:, order], 0, 2**bits - 1
    ).astype(int)
    stored = {"packed": pack(codes, bits), "scale": scales, "shape": np.array(array.shape)}
    stored |= {} if symmetric else {"zero_point": np.ascontiguousarray(pack(zeros.T, bits).T)}
    stored |= {"g_idx": order.astype(np.int32)} if shuffled else {}
    values = (codes - zeros[:, order]).astype(np.float32) * scales[:, order]
    return {f"{name}_{kind}": mx.array(a) for kind, a in stored.items()}, mx.array(values)


def compressed(form, **scheme):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"type": "int", **scheme}}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


def packed(bits, group, **more):
    return compressed("pack-quantized", num_bits=bits, group_size=group), lambda *a: integers(
        *a, bits, group, **more
    )


BLOCKS = (
    {"quant_method": "fp8", "weight_block_size": [128, 128]},
    lambda *a: fp8(*a, (128, 128), "_scale_inv"),
)
FLOAT8 = {"type": "float", "num_bits": 8}
RELEASES = {
    "Qwen3.6 FP8": ("qwen3_5_moe", *BLOCKS),
    "DeepSeek FP8": ("deepseek_v3", *BLOCKS),
    "FP8 by channel": (
        "qwen3_moe",
        compressed("float-quantized", **FLOAT8),
        lambda *a: fp8(*a, (1, None), "_scale"),
    ),
    "FP8 by block": (
        "qwen3_moe",
        compressed("float-quantized", **FLOAT8, block_structure=[128, 128]),
        lambda *a: fp8(*a, (128, 128), "_scale"),
    ),
    "Qwen3 W4": ("qwen3_moe", *packed(4, 128)),
    "Qwen3 W4 with zero points": ("qwen3_moe", *packed(4, 32, symmetric=False)),
    "Qwen3 W4 in activation order": ("qwen3_moe", *packed(4, 64, shuffled=True)),
    "Qwen3 W8 by channel": ("qwen3_moe", *packed(8, None)),
    "Qwen3.6 W4": ("qwen3_5_moe", *packed(4, 32)),
    "Nemotron W4": ("nemotron_h", *packed(4, 32)),
    "DeepSeek W8": ("deepseek_v3", *packed(8, 128)),
}


def release(name, folder):
    """The quantised checkpoint, and a plain one that holds the very values that it stands for."""
    family, settings, quantize = RELEASES[name]
    config, weights = original(family)
    stored, plain = {}, {}
    for key, array in weights.items():
        parts, plain[key] = (
            quantize(key, array) if is_projection(key, array) else ({key: array}, array)
        )
        stored |= parts
    if family == "qwen3_5_moe":  # mlx-lm reads only this family's fused experts.
        stacked = {}
        for key in [key for key in plain if ".experts.0." in key]:
            rows = [plain.pop(key.replace(".experts.0.", f".experts.{e}.")) for e in range(8)]
            stacked[key.replace(".experts.0.", ".switch_mlp.")] = mx.stack(rows)
        plain = ORIGINALS[family](torch_convs(plain) | stacked)
    quantized = save(folder / "release", config | {"quantization_config": settings}, stored)
    return quantized, tiny.save(folder / "plain", config, plain)


@pytest.mark.parametrize("name", RELEASES)
def test_a_release_gives_the_logits_of_the_values_it_stands_for(name, tmp_path):
    folder, plain = release(name, tmp_path)
    ids = tiny.tokens(12)
    model, _ = mep.load(folder, resident=0.5, kernels="fast")
    assert tiny.distance(model(ids), tiny.resident(plain)(ids)) < (
        1e-4 if tiny.ON_CPU else tiny.TOLERANCE
    )
    bits = {q.bits for _, q in runtime_of(model).plan.catalog.layers[0].layout.quantization}
    assert bits == (
        {int(name.split(" W")[1][0])} if " W" in name and "order" not in name else set()
    )


def test_a_group_that_names_a_module_comes_before_a_pattern():
    targets = {"Linear": 2, "re:.*_proj": 4, "a.v_proj": 8}
    groups = {t: {"targets": [t], "weights": {"num_bits": bits}} for t, bits in targets.items()}
    found = [
        _scheme({"config_groups": groups}, name) for name in ("a.gate", "a.q_proj", "a.v_proj")
    ]
    assert [scheme["num_bits"] for scheme in found] == [2, 4, 8]


def test_fp8_is_quantised_as_its_values_would_be(tmp_path):
    folders = release("Qwen3.6 FP8", tmp_path)
    shards = [shard_tools.shard(folder, folder.with_suffix(".mep"), bits=4) for folder in folders]
    got, wanted = (mep.load(out, resident=0.5, kernels="fast")[0](tiny.tokens(4)) for out in shards)
    assert mx.array_equal(got, wanted)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "awq", "version": "gemv", "bits": 4}, "awq as gemv"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (compressed("dense", num_bits=4), "as dense"),
        (compressed("marlin-24", num_bits=4), "marlin-24"),
        (compressed("pack-quantized", num_bits=3), "at 3 bits"),
        (compressed("pack-quantized", num_bits=4) | {"transform_config": {"a": 1}}, "transforms"),
    ],
)
def test_other_methods_are_refused_by_name(settings, words, tmp_path, cli):
    model, config = tiny.build("qwen3_moe")
    weights = dict(tree_flatten(model.parameters()))
    folder = tiny.save(tmp_path / "model", config | {"quantization_config": settings}, weights)
    assert "unquantised or MLX version" in cli("run", folder, "Hi", fails=words).stderr


def rewrite_header(path, change):
    data = path.read_bytes()
    length = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + length])
    tensors = sorted(
        (v for k, v in header.items() if k != "__metadata__"), key=lambda v: v["data_offsets"]
    )
    text = (change(header, tensors) or json.dumps(header)).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[8 + length :])


def shift(by):
    return lambda _, tensors: tensors[1].update(
        data_offsets=[n + by for n in tensors[1]["data_offsets"]]
    )


def repeat(header, _):
    name = next(key for key in header if key != "__metadata__")
    return json.dumps(header)[:-1] + f", {json.dumps(name)}: {json.dumps(header[name])}}}"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (shift(-2), "overlaps another tensor"),
        (shift(2), "follows a hole"),
        (repeat, "is there twice"),
        (
            lambda _, tensors: tensors[0].update(dtype="F8_E5M2"),
            "has the type F8_E5M2, which MLX can't",
        ),
        (lambda _, tensors: tensors[0].update(dtype="F4"), "has the type F4, which MLX can't"),
    ],
)
def test_headers_that_are_refused(change, words, stock, tmp_path, cli):
    folder = shutil.copytree(stock, tmp_path / "model")
    rewrite_header(folder / WEIGHTS, change)
    assert ("Download" in cli("run", folder, "Hi", fails=words).stderr) == ("type" not in words)


def test_a_stray_file_is_named_unless_the_index_leaves_it_out(stock, reference, tmp_path, cli):
    folder = shutil.copytree(stock, tmp_path / "model")
    index = {name: path.name for path in folder.glob("*.safetensors") for name in mx.load(path)}
    shutil.copy(tiny.make(tmp_path / "other", seed=1) / WEIGHTS, folder / "model.safetensors")
    cli("run", folder, "Hi", fails=f"{WEIGHTS} and model.safetensors of")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    tiny.assert_same(tiny.load(folder, resident=0.5)[0], reference)


@pytest.mark.parametrize(
    ("text", "revision"),
    [
        ("hf://org/name", None),
        ("hf://models/org/name@v2", "v2"),
        ("org/name.git", None),
        ("org/name@v2", "v2"),
        ("ssh://git@hf.co/org/name", None),
        ("huggingface.co/models/org/name?library=mlx", None),
        ("https://huggingface.co/org/name.git", None),
        ("git@hf.co:org/name.git", None),
        ("https://huggingface.co/org/name/tree/refs/pr/1", "refs/pr/1"),
        ("https://huggingface.co/org/name/tree/refs%2Fpr%2F1/sub", "refs/pr/1"),
    ],
)
def test_names_as_people_paste_them(text, revision):
    assert parse_name(text) == ("org/name", revision)


def test_a_bare_name_suggests_its_repository(cli):
    cli("run", "gpt-oss-20b", "Hi", fails="Did you mean mlx-community/gpt-oss-20b")
