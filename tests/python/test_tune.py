"""penstock tune sampler: what it reports and stores. Which route is faster is not tested."""

import csv
import itertools
import json
import signal
import subprocess

import pytest
from commands import ENVIRONMENT, assert_refused, penstock, write_babbler
from paths import PENSTOCK

VOCABULARIES, BATCHES, SHAPES = [32768, 65536, 128256, 152064], [1, 4, 8], ["peaked", "flat"]
FILTERS = ["top-p", "min-p", "top-k+top-p", "top-k+top-p+min-p"]


def environment(folder, **variables):
    return ENVIRONMENT | {"PENSTOCK_TUNING_DIR": str(folder / "tuning"), **variables}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """The folder and the report of the shortest run that there is."""
    folder = tmp_path_factory.mktemp("tune")
    flags = ["--seconds", "0", "--repeats", "1", "--json", "--csv", folder / "all cells.csv"]
    output = subprocess.check_output([PENSTOCK, "tune", "sampler", *flags], env=environment(folder))
    return folder, json.loads(output)


def test_the_cap_follows_from_the_cells(tuned):
    _, report = tuned
    assert list(report) == ["cap", "idle", "idle_reason", "attempts", "contended_attempts", "cells"]
    cells = {(cell["vocab"], cell["batch"]): cell for cell in report["cells"]}
    assert len(report["cells"]) == 12 and set(cells) == set(
        itertools.product(VOCABULARIES, BATCHES)
    )

    def holds(vocab):
        if any(cells[vocab, batch]["pipe_x"] < 1 for batch in BATCHES):
            return False
        if vocab < 128256:
            return True
        speeds = cells[vocab, 1]["end_to_end"]
        return speeds["rejection_tokens_per_second"] >= speeds["select_tokens_per_second"]

    assert report["cap"] == max(itertools.takewhile(holds, VOCABULARIES), default=0)
    for cell in cells.values():
        assert cell["routed"] is (cell["vocab"] <= report["cap"])
        worse = min((cell[shape] for shape in SHAPES), key=lambda detail: detail["pipe_x"])
        assert all(cell[key] == worse[key] for key in ["iso_x", "pipe_x", "pipe_spread", "rounds"])


@pytest.mark.shows_effect("seconds", "repeats")
def test_without_time_to_fill_each_cell_is_measured_once(tuned):
    """By default there are three runs or more, and those never all agree."""
    assert {cell[shape]["pipe_spread"] for cell in tuned[1]["cells"] for shape in SHAPES} == {0}


@pytest.mark.shows_effect("csv")
def test_the_csv_has_every_cell(tuned):
    folder, report = tuned
    lines = list(csv.DictReader((folder / "all cells.csv").read_text().splitlines()))
    rows = {(r["filters"], int(r["vocab"]), int(r["batch"]), r["logits"]): r for r in lines}
    assert list(rows) == list(itertools.product(FILTERS, VOCABULARIES, BATCHES, SHAPES))
    for (filters, vocab, _, _), row in rows.items():
        assert json.loads(row["routed"]) is ("top-k" not in filters or vocab <= report["cap"])
        assert 1 <= float(row["rounds"]) <= 8 and row["idle"] == report["idle"]
        for kind in ["iso", "pipe"]:
            select, rejection = (float(row[f"{kind}_{r}_us"]) for r in ["select", "rejection"])
            assert float(row[f"{kind}_x"]) == pytest.approx(select / rejection, rel=1e-5)
    for cell, shape in itertools.product(report["cells"], SHAPES):
        row = rows["top-k+top-p", cell["vocab"], cell["batch"], shape]
        assert {key: float(row[key]) for key in cell[shape]} == cell[shape]


@pytest.mark.shows_effect("sampling-rejection", "tuning-dir")
def test_the_stored_cap_is_used_from_then_on(tuned, tmp_path):
    folder, report = tuned
    (path,) = (folder / "tuning").iterdir()
    stored = json.loads(path.read_text())
    assert stored == {"version": 1, "device": stored["device"]} | {
        key: report[key] for key in ["cap", "idle", "cells"]
    }
    command = [PENSTOCK, "generate", "-m", write_babbler(tmp_path), "-p", "a", "-n", "20", "--json"]

    def generate(**variables):
        variables = environment(folder, PENSTOCK_SEED="1", **variables)
        return json.loads(subprocess.check_output(command, env=variables))

    reason = generate(PENSTOCK_THREADS="2")["sampler_route_reason"]
    assert f"cap of {report['cap']} (from this device's tuning file)" in reason
    path.write_text(json.dumps(stored | {"cap": 32768}))
    routed, turned_off = generate(), generate(PENSTOCK_SAMPLING_REJECTION="0")
    assert (routed["sampler_route"], turned_off["sampler_route"]) == ("rejection", "select")
    assert routed["ids"] == turned_off["ids"]


def test_an_interrupted_run_leaves_no_file(tmp_path):
    command = [PENSTOCK, "tune", "sampler", "--csv", tmp_path / "cells.csv"]
    with subprocess.Popen(
        command,
        env=environment(tmp_path),
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert any(line.startswith(b"timing") for line in process.stderr)
        process.send_signal(signal.SIGINT)
    assert process.returncode == -signal.SIGINT and not list(tmp_path.iterdir())


def test_bad_input_gets_one_line(tmp_path):
    assert_refused(penstock("tune"), "say what to tune", "penstock tune sampler")
    assert_refused(penstock("tune", "kernels"), 'unexpected argument "kernels"')
    assert_refused(penstock("tune", "sampler", "sampler"), "unexpected argument")
    assert_refused(penstock("tune", "sampler", "--csv", tmp_path / "a/b.csv"), "b.csv", "No such")
    assert_refused(penstock("tune", "sampler", "--csv", tmp_path), "Is a directory")
