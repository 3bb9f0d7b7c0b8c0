"""download, quantize and tune, killed or overtaken after each change that they make on disk.

c/pause_at_changes.c stops the program at each such point, so no test depends on timing.
"""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess

import pytest
import test_hub
from checkpoints import LLAMA, llama_tensors, run_plan, write_model
from commands import ENVIRONMENT, assert_refused, penstock, write_babbler
from paths import DRIVERS, PENSTOCK
from test_hub import INDEX, NAME, files_under

hub, user = test_hub.hub, test_hub.user  # the fixtures

PRELOAD = {
    "LD_PRELOAD": str(DRIVERS / "libpause_at_changes.so"),
    "ASAN_OPTIONS": "verify_asan_link_order=0",
}


def pauses(process):
    """Yields while the process is stopped, each time until it ends."""
    events = os.WEXITED | os.WSTOPPED | os.WNOWAIT
    while os.waitid(os.P_PID, process.pid, events).si_code == os.CLD_STOPPED:
        yield process
        process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def pausing(arguments, variables=ENVIRONMENT):
    """Penstock's process, which is killed at the end of the block."""
    command, quiet = [PENSTOCK, *arguments], subprocess.DEVNULL
    with subprocess.Popen(command, env=variables | PRELOAD, stdout=quiet) as process:
        try:
            yield process
        finally:
            process.kill()


def at_each_point(arguments, prepare, variables=ENVIRONMENT):
    """Yields a new process for each point, stopped there, and then kills it if it still lives."""
    for point in itertools.count():
        prepare()
        with pausing(arguments, variables) as process:
            if not next(itertools.islice(pauses(process), point, None), None):
                assert process.wait() == 0 and point > 5
                return
            yield process


def kill(process):
    process.kill()
    assert process.wait() == -signal.SIGKILL


def restore(folder, saved=None):
    shutil.rmtree(folder, ignore_errors=True)
    if saved:
        shutil.copytree(saved, folder, symlinks=True)


# ---- download ----

CHECKPOINT = {
    "config.json": b'{"model_type": "llama"}',
    "tokenizer.json": b"{}",
    "chat_template.jinja": b"{{ messages }}",
    INDEX: json.dumps({"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}).encode(),
    "a.safetensors": b"the first shard",
    "b.safetensors": b"the second shard",
}
PARTS = {f"Q6_K/tiny-Q6_K-0000{part}-of-00002.gguf": b"part %d" % part for part in (1, 2)}


def found_offline(user, name):
    """The files of the snapshot that the name loads from without the hub, or None."""
    variables = user.variables | {"HF_HUB_OFFLINE": "1"}
    command = [DRIVERS / "hub_resolve", name]
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    if result.returncode:
        assert result.returncode == 1 and "HF_HUB_OFFLINE" in result.stderr
        return None
    snapshots = user.repository / "snapshots"
    commit = os.path.relpath(result.stdout.strip(), snapshots).split("/")[0]
    return files_under(snapshots / commit)


def test_a_killed_download_is_whole_or_does_not_load_and_a_rerun_completes_it(hub, user):
    commit = hub.publish(NAME, CHECKPOINT)
    snapshot = user.repository / "snapshots" / commit
    for process in at_each_point(["download", NAME], lambda: restore(user.cache), user.variables):
        kill(process)
        files = files_under(snapshot)
        assert files.items() <= CHECKPOINT.items()
        # Named as a folder, a snapshot loads once it has its weights.
        assert files == CHECKPOINT or not {"a.safetensors", "b.safetensors"} <= set(files)
        assert found_offline(user, f"{NAME}@{commit}") in (None, CHECKPOINT)
        assert user.download() == snapshot
        assert files_under(snapshot) == CHECKPOINT
        assert (user.repository / "refs/main").read_text() == commit


def test_a_killed_update_leaves_the_old_model_or_the_new(hub, user, tmp_path):
    name, newer = NAME + ":Q6_K", {file: b"new " + content for file, content in PARTS.items()}
    hub.publish(NAME, PARTS)
    user.download(name)
    before = user.cache.rename(tmp_path / "before")
    hub.publish(NAME, newer)
    arguments = ["download", name]
    for process in at_each_point(arguments, lambda: restore(user.cache, before), user.variables):
        kill(process)
        assert found_offline(user, name) in (PARTS, newer)
        user.download(name)
        assert found_offline(user, name) == newer


@pytest.mark.parametrize("first_is_killed", [False, True])
def test_a_second_download_may_start_at_any_point_of_the_first(hub, user, first_is_killed):
    name, n_waits = NAME + ":Q6_K", 0
    hub.publish(NAME, PARTS)
    for first in at_each_point(["download", name], lambda: restore(user.cache), user.variables):
        with user.start(PENSTOCK, "download", name) as second:
            n_waits += any(line.startswith("waiting") for line in second.stderr)  # or it has ended
            if first_is_killed:
                kill(first)
            else:
                list(pauses(first))
                assert first.wait() == 0
            assert second.wait(60) == 0
        assert found_offline(user, name) == PARTS
    assert n_waits > 0


@pytest.mark.parametrize("way", ["../" * 5, "a/" + "../" * 6, "absolute"])
def test_no_name_from_the_hub_leads_out_of_the_models_folder(hub, user, way):
    """Each way ends in the home folder, and the hub offers the file that is named."""
    way = f"{user.home}/" if way == "absolute" else way + "../"
    shard = {INDEX: json.dumps({"weight_map": {"a": way + "out"}}).encode(), way + "out": b"1"}
    hub.publish(NAME, CHECKPOINT | shard)
    assert "not a plain file name" in user.download_error()
    hub.publish(NAME, {way + "out-Q8_0.gguf": b"1"})
    assert "no GGUF files" in user.download_error(NAME + ":Q8_0")
    modules = {"modules.json": json.dumps([{"path": way + "out"}]).encode()}
    hub.publish(NAME, CHECKPOINT | modules | {way + "out/config.json": b"1"})
    assert files_under(user.download()) == CHECKPOINT | modules
    assert not list(user.home.parent.rglob("out*"))


# ---- quantize ----


@pytest.fixture
def quantizing(tmp_path):
    """The command's arguments, its folder, and the files that it writes when left alone."""
    config, target = LLAMA | {"num_hidden_layers": 1}, tmp_path / "the copy"
    source = write_model(tmp_path / "source", config, llama_tensors(config))
    (source / "additional_chat_templates").mkdir()
    for name in ("tokenizer.json", "additional_chat_templates/tool_use.jinja"):
        (source / name).write_text(name)
    arguments = ["quantize", "-m", source, "-o", target]
    assert penstock(*arguments).returncode == 0
    whole = files_under(target)
    restore(target)
    return arguments, target, whole


def assert_whole_or_redone(arguments, target, whole):
    assert all(run_plan(hidden).returncode == 1 for hidden in target.glob(".*"))
    if target.exists() and run_plan(target).returncode == 0:
        assert_refused(penstock(*arguments), "not empty")  # as after any run that has finished
        assert files_under(target).items() >= whole.items()
    else:
        rerun = penstock(*arguments)
        assert rerun.returncode == 0, rerun.stderr
        assert files_under(target) == whole


def kill_before_the_config_is_moved(arguments, target, whole):
    with pausing(arguments) as process:
        others = {name.split("/")[0] for name in whole} - {"config.json"}
        assert any(others <= set(os.listdir(target)) for _ in pauses(process))


def test_a_killed_quantize_is_whole_or_does_not_load_and_a_rerun_succeeds(quantizing):
    arguments, target, _ = quantizing
    for process in at_each_point(arguments, lambda: restore(target)):
        kill(process)
        assert_whole_or_redone(*quantizing)


def test_quantize_may_be_killed_again_while_it_clears_what_was_left(quantizing, tmp_path):
    arguments, target, _ = quantizing
    kill_before_the_config_is_moved(*quantizing)
    left = target.rename(tmp_path / "left")
    for process in at_each_point(arguments, lambda: restore(target, left)):
        kill(process)
        is_cleared = not os.listdir(target)
        assert_whole_or_redone(*quantizing)
        if is_cleared:
            break
    assert is_cleared


def test_a_users_file_beside_what_was_left_stops_quantize(quantizing):
    arguments, target, _ = quantizing
    kill_before_the_config_is_moved(*quantizing)
    (target / "LICENSE").write_text("mine")
    before = files_under(target)
    assert_refused(penstock(*arguments), "not empty")
    assert files_under(target) == before


# ---- tune ----


def test_a_killed_tune_leaves_the_old_files_or_the_new_and_a_rerun_completes_them(tmp_path):
    """Measuring takes seconds, so it is done once, and copies of the process store the result."""
    files = tmp_path / "files"
    folder, table = files / "tuning", files / "cells.csv"
    variables = ENVIRONMENT | {"PENSTOCK_TUNING_DIR": str(folder), "KILL_COPIES": "1"}
    arguments = ["tune", "sampler", "--seconds", "0", "--repeats", "1", "--csv", table]
    command = [PENSTOCK, "generate", "-m", write_babbler(tmp_path), "-p", "a", "-n", "1", "--json"]

    def prepare():
        restore(files)
        files.mkdir()
        table.write_text("old")

    def state():
        result = subprocess.run(command, env=variables, capture_output=True, check=True)
        assert b"tuning" not in result.stderr
        is_tuned = "tuning file" in json.loads(result.stdout)["sampler_route_reason"]
        return is_tuned, [file.read_text() for file in folder.glob("*.json")], table.read_text()

    after_kills, after_reruns = [], []
    prepare()
    with pausing(arguments, variables) as process:
        for states, _ in zip(itertools.cycle([after_kills, after_reruns]), pauses(process)):
            states.append(state())
            if states is after_reruns:
                prepare()
        assert process.wait() == 0
    whole = _, stored, _ = state()
    assert len(after_kills) > 5 and after_reruns == [whole] * len(after_kills)
    assert [seen for seen, _ in itertools.groupby(after_kills)] == [
        (False, [], "old"),
        (True, stored, "old"),
        whole,
    ]
    assert whole[0] and whole[2].startswith("filters,")
