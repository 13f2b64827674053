"""What the real hub and its mirrors do, on a hub of our own."""

import hashlib
import json
import time
from itertools import pairwise

import pytest
import tiny
from huggingface_hub import constants, hf_hub_download, snapshot_download

import mlx_expert_pager as mep
import shard_tools
from shard_tools import publish
from shard_tools.sources import hub as hub_source
from shard_tools.sources import hub_api, hub_client
from shard_tools.sources.checkpoint import Checkpoint


def once(hub, kind, *faults):
    pending = list(faults)
    hub.fault = lambda asked: pending.pop(0) if asked == kind and pending else None


def test_an_outage_is_waited_out_once_the_hub_has_answered(
    hub, sharded, reference, monkeypatch, caplog
):
    model, _ = tiny.load(
        hub.add("org/model", sharded), resident=0.25, on_demand=True, lookahead="off"
    )
    session, refusals = hub_client.get_session(), iter(range(30))

    def flaky():
        if next(refusals, None) is not None:
            raise ConnectionRefusedError
        return session

    monkeypatch.setattr(hub_client, "get_session", flaky)
    monkeypatch.setattr(hub_api, "outage_seconds", lambda: 60)
    tiny.assert_same(model, reference)
    assert caplog.text.count("trying again for a minute") == 1


def test_a_listing_that_is_cut_short_is_paged_through_and_never_kept(hub, sharded, reference):
    name, hub.most_siblings = hub.add("org/model", sharded), 3
    hub.fault = lambda kind: "404" if kind == "tree" else None
    with pytest.raises(mep.PagerError, match="has no"):
        tiny.load(name, resident=0.25)
    hub.fault = lambda kind: None
    tiny.assert_same(tiny.load(name, resident=0.25, on_demand=True)[0], reference)
    assert hub.requests["tree"] == 3


@pytest.mark.parametrize("fault", ["501", (429, ("Retry_After", 1))])
def test_a_tree_that_fails_is_done_without(fault, hub, stock, monkeypatch):
    listing = hub_source.HubSource._list_files  # Only the tree is given little time.
    monkeypatch.setattr(hub_source.HubSource, "_list_files", lambda s, i, _: listing(s, i, 0.5))
    hub.fault = lambda kind: fault if kind == "tree" else None
    assert len(Checkpoint(hub.add("org/model", stock)).files) == 3


def test_a_slow_hub_is_waited_for_if_the_cache_has_no_weights(hub, stock, monkeypatch):
    name = hub.add("org/model", stock)
    for file in ("config.json", "tokenizer.json", "model-00001-of-00003.safetensors"):
        hf_hub_download(name, file)
    monkeypatch.setattr(hub_source, "BRIEF", 0.05)
    hub.fault = lambda kind: time.sleep(0.3 * (kind == "info"))
    assert len(Checkpoint(name).files) == 3


@pytest.mark.parametrize(
    ("kind", "status"), [("info", 402), ("info", 429), ("resolve", 403), ("resolve", 402)]
)
def test_the_hubs_own_reason_is_passed_on(kind, status, hub, stock, cli):
    refusal = (status, ("X_Error_Message", "The quota is used up"))
    hub.fault = lambda asked: refusal if asked == kind else None
    result = cli("run", hub.add("org/model", stock), "Hi", fails="The quota is used up")
    assert "network" not in result.stderr and "gated" not in result.stderr


def test_a_full_storage_quota_is_not_a_login(hub, sharded, cli):
    refusal = (403, ("X_Error_Message", "Private repository storage limit reached"))
    hub.fault = lambda kind: refusal if kind == "batch" else None
    assert "login" not in cli("shard", sharded, "--push", "me/m", fails="storage limit").stderr


@pytest.mark.parametrize("kind", ["commit", "preupload", "create"])
def test_a_push_is_tried_again_in_small_commits(kind, hub, roomy, tmp_path, monkeypatch):
    out = shard_tools.shard(
        roomy, tmp_path / "out", experts_per_shard=8 if kind == "commit" else 256
    )
    once(hub, kind, "504", (429, ("Retry_After", 0)))
    publish.push(out, "me/model")
    sizes = [len(files) for files in hub.repos["me/model"].commits.values()]
    assert sizes[-1] == sum(path.is_file() for path in out.rglob("*"))
    assert max(after - before for before, after in pairwise(sizes)) <= 100


@pytest.mark.parametrize(("left", "seconds"), [(2000, 0), (0, 1)])
def test_a_429_waits_for_the_window_only_if_the_quota_is_spent(left, seconds, hub, stock, caplog):
    once(hub, "resolve", (429, ("Retry_After", 0), ("RateLimit", f'"resolvers";r={left};t=1')))
    Checkpoint(hub.add("org/model", stock))
    assert f"waiting {seconds} s" in caplog.text


def test_a_sha_256_repository(hub, stock, reference):
    hub.small_hash = lambda data: hashlib.sha256(b"blob %d\0" % len(data) + data).hexdigest()
    tiny.assert_same(
        tiny.load(hub.add("org/model", stock), resident=0.5, on_demand=True)[0], reference
    )


def test_a_gated_repositorys_masked_hashes(hub, stock, reference):
    hub.masked = True
    tiny.assert_same(
        tiny.load(hub.add("org/model", stock), resident=0.5, on_demand=True)[0], reference
    )


@pytest.mark.parametrize("order", [(True, False, True), (False, True, False)])
def test_blobs_named_by_another_hash_keep_one_identity(order, hub, stock, monkeypatch, cli):
    name = hub.add("org/model", stock)
    snapshot = type(stock)(snapshot_download(name))
    for link in snapshot.glob("*.safetensors"):
        blob = link.resolve()
        renamed = blob.rename(blob.with_name(blob.name[::-1]))
        link.unlink()
        link.symlink_to(renamed)
    identities = set()
    for offline in order:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        identities.add(Checkpoint(name).identity)
    assert len(identities) == 1
    assert (
        json.loads(cli("plan", name, "--json", "--read-rate", "1GB").stdout)["download_bytes"] == 0
    )
