"""The loopback Hub accepts a file only if it has received exactly that file's bytes."""

import hashlib
import json
import os
import random
import subprocess
import sys
from array import array
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
from huggingface_hub import hf_hub_download

from tests.support.hub import TOKEN, Hub
from tests.support.hub_routes import XET_TOKEN

REPO = "acme/model"
_random = random.Random(0)
# Xet stores these three uncompressed, with LZ4, and with LZ4 after grouping the bytes. The last repeats its chunks.
FILES = {
    "noise.safetensors": _random.randbytes(300_001),
    "text.safetensors": b"".join(b"line %d\n" % index for index in range(30_000)),
    "floats.safetensors": array("f", (_random.gauss(0, 1) for _ in range(100_000))).tobytes() + b"odd",
    "repeats.safetensors": _random.randbytes(900_000) * 3,
}
UPLOAD = f"""
import sys
from huggingface_hub import HfApi
HfApi().create_repo({REPO!r})
for path in sys.argv[1:]:
    HfApi().upload_file(path_or_fileobj=path, path_in_repo=path, repo_id={REPO!r})
"""


def sha256(content):
    return hashlib.sha256(content).hexdigest()


@pytest.fixture(scope="module")
def sent(tmp_path_factory):
    """What the real client sends for each file through Xet: `{name: (the xorb's route, the xorb, the shard)}`."""
    folder, hub, requests = tmp_path_factory.mktemp("xet"), Hub(), []
    for name, content in FILES.items():
        (folder / name).write_bytes(content)
    answer = hub.answer
    hub.answer = lambda request: (requests.append((request.route, request.body)), answer(request))[1]
    env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HF_HOME": str(folder), "HF_XET_CACHE": str(folder / "xet")}
    env["HF_HUB_DISABLE_XET"] = "0"
    try:
        subprocess.run([sys.executable, "-c", UPLOAD, *FILES], env=os.environ | env, cwd=folder, check=True)
    finally:
        hub.close()
    assert hub.count("lfs_put") == 0
    assert FILES.items() <= hub.read(REPO, "main").items()
    xorbs = [(route, body) for route, body in requests if "/xorbs/" in route]
    shards = [body for route, body in requests if route in ("/shards", "/v1/shards")]
    return {name: (*xorb, shard) for name, xorb, shard in zip(FILES, xorbs, shards, strict=True)}


def post(hub, route, body, token=XET_TOKEN):
    """The Hub's error message, or None if it accepts the request."""
    try:
        urlopen(Request(hub.url + route, body, {"Authorization": f"Bearer {token}"})).close()
    except HTTPError as error:
        return json.load(error)["error"]
    return None


def commit(hub, oid, size):
    hub.write(REPO, "main", {})
    file = {"path": "model.safetensors", "oid": oid, "size": size}
    lines = [{"key": "header", "value": {"summary": "Add weights"}}, {"key": "lfsFile", "value": file}]
    return post(hub, f"/api/models/{REPO}/commit/main", "\n".join(map(json.dumps, lines)).encode(), TOKEN)


def test_the_files_cover_every_compression(sent):
    assert {xorb[4] for _, xorb, _ in sent.values()} == {0, 1, 2}


@pytest.mark.parametrize("name", FILES)
def test_a_xet_upload_is_downloaded_unchanged(hub, sent, name):
    route, xorb, shard = sent[name]
    assert post(hub, route, xorb) is None
    assert post(hub, "/v1/shards", shard) is None
    assert commit(hub, sha256(FILES[name]), len(FILES[name])) is None
    assert Path(hf_hub_download(REPO, "model.safetensors")).read_bytes() == FILES[name]


def test_a_commit_with_a_wrong_hash_or_size_is_refused(hub, sent):
    content, (route, xorb, shard) = FILES["noise.safetensors"], sent["noise.safetensors"]
    assert post(hub, route, xorb) is None
    assert "does not exist" in commit(hub, sha256(content), len(content))  # no shard yet
    assert post(hub, "/v1/shards", shard) is None
    assert "does not exist" in commit(hub, sha256(b"other"), len(content))
    assert "wrong size" in commit(hub, sha256(content), len(content) + 1)
    assert hub.read(REPO, "main") == {}


def test_missing_or_changed_data_is_refused(hub, sent):
    content, (route, xorb, shard) = FILES["noise.safetensors"], sent["noise.safetensors"]
    assert "not uploaded" in post(hub, "/v1/shards", shard)
    assert "truncated" in post(hub, route, xorb[:-1])

    first_chunk = xorb[: 8 + int.from_bytes(xorb[1:4], "little")]
    assert post(hub, route, first_chunk) is None
    assert "not uploaded" in post(hub, "/v1/shards", shard)

    assert post(hub, route, xorb[:-1] + bytes([xorb[-1] ^ 1])) is None
    assert "does not match its sha256" in post(hub, "/v1/shards", shard)
    assert "does not exist" in commit(hub, sha256(content), len(content))


def test_xet_uploads_need_the_xet_token(hub, sent):
    route, xorb, shard = sent["noise.safetensors"]
    assert post(hub, route, xorb, TOKEN) == post(hub, "/v1/shards", shard, TOKEN) == "Invalid Xet access token"
