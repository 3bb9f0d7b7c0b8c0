"""download, list, rm and loading by name, against a mock hub and huggingface_hub's own cache."""

import fcntl
import json
import os
import pty
import random
import re
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir, snapshot_download
from mock_hub import MockHub, etag
from paths import DRIVERS, PENSTOCK

NAME = "acme/tiny-1.5"
WEIGHTS = random.Random(0).randbytes(200_000)
NEEDED = {
    "config.json": b'{"model_type": "llama"}',
    "tokenizer.json": b"{}",
    "generation_config.json": b"{}",  # one blob under two names
    "chat_template.jinja": b"",
    "model.safetensors": WEIGHTS,
}
UNNEEDED = {"README.md": b"# Tiny", "onnx/model.onnx": b"onnx", "consolidated.safetensors": b"2nd"}
INDEX = "model.safetensors.index.json"


def sharded(*shards):
    weight_map = {f"tensor{i}": shard for i, shard in enumerate(shards * 2)}
    files = {name: content for name, content in NEEDED.items() if name != "model.safetensors"}
    files[INDEX] = json.dumps({"weight_map": weight_map}).encode()
    return files | {shard: WEIGHTS[i:] for i, shard in enumerate(shards)}


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def layout(repository):
    """Every link's target, and every ref's and blob's content."""
    paths = [p for area in ("blobs", "refs", "snapshots") for p in (repository / area).rglob("*")]
    return {
        path.relative_to(repository): path.readlink() if path.is_symlink() else path.read_bytes()
        for path in paths
        if not path.is_dir()
    }


class User:
    """Someone with an empty home folder, whose hub is the mock."""

    def __init__(self, hub, home):
        home.mkdir()
        self.hub = hub
        self.home = home
        self.cache = home / ".cache/huggingface/hub"
        self.repository = self.cache / "models--acme--tiny-1.5"
        self.variables = {"HOME": str(home), "HF_ENDPOINT": hub.url}

    def start(self, *command, stderr=subprocess.PIPE):
        return subprocess.Popen(
            command,
            env=self.variables,
            cwd=self.home,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )

    def succeeds(self, *command):
        process = self.start(*command)
        output, self.notices = process.communicate(timeout=60)
        assert process.returncode == 0, self.notices
        return output.strip()

    def fails(self, *command):
        process = self.start(*command)
        output, errors = process.communicate(timeout=60)
        assert process.returncode in (1, 2) and not output, errors
        assert re.fullmatch("(downloading .*\n)?penstock: .*\n", errors)
        return errors.splitlines()[-1]

    def download(self, name=NAME):
        return Path(self.succeeds(PENSTOCK, "download", name))

    def resolve(self, name=NAME):
        return Path(self.succeeds(DRIVERS / "hub_resolve", name))

    def download_error(self, name=NAME):
        return self.fails(PENSTOCK, "download", name)

    def resolve_error(self, name=NAME):
        return self.fails(DRIVERS / "hub_resolve", name)

    def listing(self):
        return json.loads(self.succeeds(PENSTOCK, "list", "--json"))

    def python_client(self, function, *arguments, **options):
        options = {"cache_dir": self.cache, "endpoint": self.hub.url, "token": False, **options}
        return Path(function(NAME, *arguments, **options))

    def leave_partial_weights(self, content):
        (self.repository / "blobs").mkdir(parents=True)
        name = etag("model.safetensors", WEIGHTS) + ".incomplete"
        (self.repository / "blobs" / name).write_bytes(content)


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    hub = MockHub()
    hub.publish(NAME, NEEDED | UNNEEDED)
    yield hub
    hub.close()


@pytest.fixture
def user(hub, tmp_path):
    return User(hub, tmp_path / "my home")


@pytest.mark.parametrize(
    ("revision", "files"),
    [
        ("main", NEEDED),
        ("refs/pr/1", NEEDED),
        ("commit", sharded("a.safetensors", "b.safetensors")),
    ],
)
def test_the_cache_is_the_one_huggingface_hub_writes(hub, user, tmp_path, files, revision):
    commit = hub.publish(NAME, files | UNNEEDED, revision)
    revision = commit if revision == "commit" else revision
    assert contents(user.download(f"{NAME}@{revision}")) == files

    theirs = tmp_path / "theirs"
    user.python_client(
        snapshot_download, revision=revision, allow_patterns=list(files), cache_dir=theirs
    )
    assert layout(user.repository) == layout(theirs / user.repository.name)
    assert scan_cache_dir(user.cache).warnings == []
    (model,) = user.listing()
    assert (model["name"], model["revisions"]) == (NAME, [revision])
    assert model["size_bytes"] == pytest.approx(scan_cache_dir(theirs).size_on_disk, abs=40)


def files_under(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


MODULES = [{"path": path} for path in ("", "1_Pooling", "2_Dense", "3_Normalize", "../up")]
BESIDE_THE_WEIGHTS = {
    "modules.json": json.dumps(MODULES).encode(),
    "sentence_bert_config.json": b"1",
    "config_sentence_transformers.json": b"2",
    "1_Pooling/config.json": b"3",
    "2_Dense/config.json": b"4",
    "2_Dense/model.safetensors": b"5",
    "chat_template.json": b"6",
    "additional_chat_templates/tool_use.jinja": b"7",
}


def test_modules_and_templates_come_along(hub, user):
    hub.publish(NAME, NEEDED | UNNEEDED | BESIDE_THE_WEIGHTS | {"2_Dense/pytorch_model.bin": b""})
    snapshot = user.resolve()
    assert files_under(snapshot) == NEEDED | BESIDE_THE_WEIGHTS
    hub.requests.clear()
    assert user.resolve() == snapshot and hub.requests == []

    (snapshot / "2_Dense/config.json").unlink()
    user.variables["HF_HUB_OFFLINE"] = "1"
    assert user.resolve() == snapshot
    del user.variables["HF_HUB_OFFLINE"]
    assert files_under(user.resolve()) == NEEDED | BESIDE_THE_WEIGHTS


@pytest.mark.parametrize("generates", [True, False])
def test_a_download_from_before_modules_were_fetched(hub, user, generates):
    files = {name: NEEDED[name] for name in NEEDED if generates or "generation" not in name}
    hub.publish(NAME, files)
    user.download()
    (record,) = user.repository.glob(".no_exist/*/modules.json")
    record.unlink()
    hub.requests.clear()
    user.resolve()
    assert (hub.requests == [], record.exists()) == (generates, not generates)


def test_huggingface_hub_reuses_our_download(hub, user):
    snapshot = user.download()
    assert user.python_client(snapshot_download, local_files_only=True) == snapshot
    assert user.python_client(hf_hub_download, "model.safetensors").parent == snapshot
    assert hub.downloads() == [0]


def test_we_reuse_huggingface_hubs_download_without_the_network(hub, user):
    snapshot = user.python_client(snapshot_download)
    hub.requests.clear()
    assert user.resolve() == snapshot
    assert hub.requests == []


@pytest.mark.parametrize("left_out", ["chat_template.jinja", "tokenizer.json", "*.safetensors"])
def test_another_tools_partial_snapshot_is_completed_first(user, left_out):
    user.python_client(snapshot_download, ignore_patterns=[left_out])
    user.variables["HF_HUB_OFFLINE"] = "1"
    assert "no complete copy in the cache: HF_HUB_OFFLINE" in user.resolve_error()
    del user.variables["HF_HUB_OFFLINE"]
    assert contents(user.resolve()).items() >= NEEDED.items()


def test_a_snapshot_without_a_record_of_its_files_is_confirmed_once(hub, user):
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        snapshot = user.python_client(hf_hub_download, name).parent
    hub.publish(NAME, NEEDED | {"model.safetensors": b"newer"})
    hub.tamper = lambda request, reply: setattr(reply, "status", 403)
    assert user.resolve() == snapshot
    assert "as it is cached" in user.notices

    hub.tamper = lambda request, reply: None
    assert contents(user.resolve()) == NEEDED
    hub.requests.clear()
    assert user.resolve() == snapshot
    assert hub.requests == []


def test_only_download_looks_for_a_newer_commit(hub, user):
    first = user.resolve()
    newer = hub.publish(NAME, NEEDED | {"config.json": b'{"newer": true}'})
    hub.requests.clear()
    assert user.resolve(NAME + "/") == first
    assert hub.requests == []
    assert user.download().name == user.resolve().name == newer
    assert hub.downloads() == []  # the weights are the same


def test_a_failed_update_leaves_the_old_commit_in_use(hub, user):
    first = user.download()
    hub.publish(NAME, NEEDED | {"model.safetensors": b"newer"})
    hub.tamper = lambda request, reply: request.at_storage and setattr(reply, "status", 403)
    assert "model.safetensors: HTTP 403" in user.download_error()
    assert user.resolve() == first


def test_a_cut_download_is_never_loaded_and_resumes_in_a_new_process(hub, user):
    def cut_then_refuse(request, reply):
        if request.at_storage:
            reply.cut_after = 120_000
            reply.status = 403 if request.first_byte else 200

    hub.tamper = cut_then_refuse
    user.download_error()
    assert user.listing()[0]["revisions"] == []
    user.variables["HF_HUB_OFFLINE"] = "yes"
    for name in (NAME, f"{NAME}@{hub.refs[NAME, 'main']}"):
        assert "no complete copy" in user.resolve_error(name)

    del user.variables["HF_HUB_OFFLINE"]
    hub.tamper = lambda request, reply: None
    hub.requests.clear()
    assert contents(user.resolve()) == NEEDED
    assert hub.downloads() == [120_000]


def test_broken_connections_and_busy_servers_are_tried_again(hub, user):
    def unreliable(request, reply):
        if len(hub.requests) == 1:
            reply.status = 503
        reply.cut_after = 70_000

    hub.tamper = unreliable
    assert contents(user.download()) == NEEDED
    assert hub.downloads() == [0, 70_000, 140_000]


def test_a_server_that_ignores_the_range_starts_the_file_again(hub, user):
    def send_all(request, reply):
        if request.at_storage:
            reply.status, reply.body = 200, WEIGHTS

    hub.tamper = send_all
    user.leave_partial_weights(WEIGHTS[:5000])
    assert contents(user.download()) == NEEDED
    assert hub.downloads() == [5000]


@pytest.mark.parametrize(
    ("kept", "requests"),
    [(b"damaged", [7, 0]), (WEIGHTS, []), (WEIGHTS + b"!", [0])],
    ids=[0, 1, 2],
)
def test_a_kept_part_is_verified(hub, user, kept, requests):
    user.leave_partial_weights(kept)
    assert contents(user.download()) == NEEDED
    assert hub.downloads() == requests


def test_the_hubs_checksum_outlasts_a_redirect_that_gives_no_size(hub, user):
    hub.tamper = lambda request, reply: reply.headers.pop("X-Linked-Size", None)
    assert contents(user.download()) == NEEDED


def test_download_repairs_a_truncated_file(user):
    os.truncate(user.download() / "model.safetensors", 10)
    assert contents(user.download()) == NEEDED


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_content_that_fails_its_checksum_is_discarded(hub, user, name):
    def flip(request, reply):
        if request.path.endswith(name):
            reply.body = reply.body[::-1]

    hub.tamper = flip
    assert f"{name}: the download doesn't match its checksum" in user.download_error()
    assert not list(user.repository.glob(f"blobs/{etag(name, NEEDED[name])}*"))


def test_a_write_that_fails_is_reported_and_resumed(hub, user):
    limited = ["/bin/sh", "-c", 'ulimit -f 100 && exec "$@"', "-", PENSTOCK, "download", NAME]
    assert "File too large" in user.fails(*limited)
    assert contents(user.download()) == NEEDED
    assert hub.downloads()[-1] > 0


def test_weights_that_the_disk_cannot_hold_are_refused_at_once(hub, user):
    def enlarge(request, reply):
        if "X-Linked-Size" in reply.headers:
            reply.headers["X-Linked-Size"] = 280 * 10**12

    hub.tamper = enlarge
    assert "no space: the weights need 280.0 TB" in user.download_error()
    assert hub.downloads() == []


def test_downloads_wait_for_each_other(hub, user):
    locks = user.cache / ".locks" / user.repository.name
    locks.mkdir(parents=True)
    with open(locks / f"{etag('config.json', NEEDED['config.json'])}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        processes = [user.start(PENSTOCK, "download", NAME) for _ in range(3)]
        assert all(process.stderr.readline().startswith("waiting") for process in processes)
    for process in processes:
        assert contents(process.communicate(timeout=60)[0].strip()) == NEEDED
    assert hub.downloads() == [0]


@pytest.mark.parametrize(("source", "storage"), [("variable", "localhost"), ("file", "127.0.0.1")])
def test_the_token_goes_to_the_hubs_host_and_port_alone(hub, user, source, storage):
    hub.storage_url = f"http://{storage}:{hub.storage.server_port}"
    hub.required_token = "hf_example"
    assert re.search("gated.*HF_TOKEN", user.download_error())
    if source == "variable":
        user.variables["HF_TOKEN"] = "hf_example"
    else:
        user.cache.mkdir(parents=True, exist_ok=True)
        (user.cache.parent / "token").write_bytes(b"\xef\xbb\xbfhf_example\r\n")
    hub.requests.clear()
    assert contents(user.download()) == NEEDED
    assert {(request.at_storage, request.authorization) for request in hub.requests} == {
        (False, "Bearer hf_example"),
        (True, None),
    }


@pytest.mark.parametrize(
    ("variables", "cache"),
    [
        ({"XDG_CACHE_HOME": "~/x"}, "x/huggingface/hub"),
        ({"XDG_CACHE_HOME": "~/x", "HF_HOME": "~/h/"}, "h/hub"),
        ({"HF_HOME": "~/h", "HUGGINGFACE_HUB_CACHE": "old"}, "old"),
        ({"HUGGINGFACE_HUB_CACHE": "old", "HF_HUB_CACHE": "new [1]"}, "new [1]"),
    ],
)
def test_variables_move_the_cache(hub, user, variables, cache):
    user.variables |= variables | {"HF_ENDPOINT": hub.url + "/"}
    assert (user.home / user.download()).is_relative_to(user.home / cache / user.repository.name)
    assert [model["name"] for model in user.listing()] == [NAME]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("acme/unknown", "no such folder or cached model: not found on the hub"),
        (NAME + "@v9", "no such revision"),
        ("./models/tiny", "no such folder, and not a hub name"),
        ("gpt2", "no such folder, and not a hub name (OWNER/NAME)"),
        (__file__, "is a file; a model is the folder"),
    ],
)
def test_a_model_that_is_not_there(user, name, message):
    assert message in user.resolve_error(name)
    assert not user.cache.exists()


def test_a_folder_comes_before_a_hub_name(hub, user):
    (user.home / NAME).mkdir(parents=True)
    assert user.resolve() == Path(NAME)
    assert hub.requests == []


def test_a_hub_that_is_down(hub, user):
    hub.close()
    assert f"can't reach {hub.url}" in user.download_error()


@pytest.mark.parametrize(
    "name", ["../up", "a/..", "a/b/c", "/a", "a--b/c", "a/b@", "a/b@../x", "a/b?"]
)
def test_malformed_names_reach_neither_the_hub_nor_the_disk(hub, user, name):
    for command in ("download", "rm"):
        assert "not a hub name" in user.fails(PENSTOCK, command, name)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": b"{}", "pytorch_model.bin": b""}, "has no model.safetensors"),
        ({"config.json": b"{}", "model.safetensors": b""}, "has no tokenizer.json"),
        (sharded("../up.safetensors"), "not a plain file name"),
        (sharded() | {INDEX: b'{"weight_map": {"a": "gone"}}'}, "gone, which the hub doesn't have"),
        (sharded() | {INDEX: b"{"}, "invalid JSON"),
    ],
)
def test_a_repository_that_is_no_usable_model(hub, user, files, message):
    hub.publish(NAME, files)
    assert message in user.download_error()
    assert hub.downloads() == []


@pytest.mark.parametrize(
    ("path", "change", "message"),
    [
        ("/main", {"body": b"<html>Sign in to the network</html>"}, "names no commit"),
        ("/main", {"body": b'{"sha": "../up"}'}, "names no commit"),
        ("/config.json", {"status": 200, "headers": {"ETag": "../up"}}, "is no checksum"),
        ("/main", {"status": 302, "headers": {"Location": "main"}}, "redirects"),
    ],
)
def test_a_nonsensical_answer_is_refused(hub, user, path, change, message):
    hub.tamper = lambda request, reply: request.path.endswith(path) and vars(reply).update(change)
    assert message in user.download_error()


def test_a_progress_bar_is_drawn_on_a_terminal_only(user):
    screen, terminal = pty.openpty()
    user.start(PENSTOCK, "download", NAME, stderr=terminal).communicate(timeout=60)
    os.close(terminal)
    with open(screen, "rb", buffering=0) as stream:
        shown = b""
        while b"model.safetensors" not in shown:
            shown += stream.read(4096)
    assert re.search(rb"\r *\d+% \[.* of 200\.0 kB", shown)

    user.succeeds(PENSTOCK, "rm", NAME)
    user.download()
    assert user.notices == f"downloading {NAME} (200.0 kB) to {user.cache}\n"


def test_list_and_rm(hub, user):
    assert user.listing() == []
    hub.publish("acme/other", NEEDED)
    user.download()
    kept = user.download("acme/other")
    assert user.succeeds(PENSTOCK, "list").splitlines()[1:] == [
        "acme/other     200.1 kB  main",
        "acme/tiny-1.5  200.1 kB  main",
    ]
    assert "all its revisions" in user.fails(PENSTOCK, "rm", NAME + "@main")
    user.succeeds(PENSTOCK, "rm", NAME)
    assert [repository.repo_id for repository in scan_cache_dir(user.cache).repos] == ["acme/other"]
    assert contents(kept) == NEEDED
    assert "not in the cache" in user.fails(PENSTOCK, "rm", NAME)


def test_rm_frees_shared_content_with_its_last_user_and_nothing_else(hub, user):
    hub.publish("acme/other", NEEDED)
    shared = user.cache / "blobs/ab" / ("ab" * 32)
    outside = user.home / "my-config.json"
    snapshots = [user.download(name) for name in (NAME, "acme/other")]
    shared.parent.mkdir(parents=True)
    for snapshot in snapshots:
        for name, place in (("model.safetensors", shared), ("config.json", outside)):
            blob = (snapshot / name).resolve()
            blob.replace(place)
            blob.symlink_to(os.path.relpath(place, blob.parent))
    user.succeeds(PENSTOCK, "rm", NAME)
    assert contents(snapshots[1]) == NEEDED
    user.succeeds(PENSTOCK, "rm", "acme/other")
    assert not shared.exists()
    assert outside.exists()


@pytest.mark.parametrize("start", ["a/", "a/b:", "a/b@"])
def test_each_part_of_a_name_has_a_limit(user, start):
    longest = start + "c" * (197 if start == "a/" else 199)
    assert "not found on the hub" in user.download_error(longest)
    assert "at most 199 bytes" in user.download_error(longest + "c")


def test_a_list_of_files_has_a_limit(user):
    user.hub.tamper = lambda _, reply: vars(reply).update(body=bytes((64 << 20) + 1))
    assert "over 64 MiB" in user.download_error()


def test_only_the_first_modules_are_fetched(user):
    modules = [{"path": f"m{i}"} for i in range(65)]
    files = {"m63/config.json": b"1", "m64/config.json": b"2"}
    user.hub.publish(NAME, NEEDED | files | {"modules.json": json.dumps(modules).encode()})
    snapshot = user.download()
    assert [(snapshot / name).exists() for name in files] == [True, False]
