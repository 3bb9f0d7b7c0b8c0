"""penstock profile, its files, and its import and report. No test depends on a speed."""

import collections
import html.parser
import itertools
import json
import shutil
from pathlib import Path

import pytest
from commands import PRINTED_ERROR, assert_refused, penstock, penstock_json

STORED = Path(__file__).parents[1] / "profiles" / "version_1"
CONFIG = {
    "model_type": "granitemoehybrid",
    "layer_types": ["mamba", "attention", "mamba"],
    "num_hidden_layers": 3,
    "hidden_size": 64,
    "intermediate_size": 64,
    "shared_intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "mamba_n_heads": 2,
    "mamba_d_head": 64,
    "mamba_n_groups": 1,
    "mamba_d_state": 16,
    "vocab_size": 256,
    "max_position_embeddings": 256,
}
N_STEPS, BATCH = 6, 2
HOSTILE_NAME = "<img src=x onerror=alert(1)> & é.json"

pytestmark = pytest.mark.usefixtures("small_device")


@pytest.fixture(scope="module")
def profiled(tmp_path_factory):
    """The shape, the profile's folder and what --json printed."""
    folder = tmp_path_factory.mktemp("profile")
    config = folder / HOSTILE_NAME
    config.write_text(json.dumps(CONFIG))
    flags = ["--config", config, "-n", N_STEPS, "--batch", BATCH, "-o", folder / "new/fused"]
    return config, folder / "new/fused", penstock_json("profile", *flags, "--device-memory=32MiB")


def test_the_figures_follow_their_definitions(profiled):
    *_, summary = profiled
    n = N_STEPS * BATCH
    window, busy = summary["window_ns"] / 1e6, summary["busy_ns"] / 1e6
    plain = summary["plain_ms_per_token"]
    assert (summary["tokens"], summary["host_gap_attribution_residual_ns"]) == (n, 0)
    is_tie = busy / n == pytest.approx(plain, rel=PRINTED_ERROR)
    assert summary["trace_slowed_kernels"] is (busy / n > plain) or is_tie
    scale = max(plain - busy / n, 0) / ((window - busy) / n)
    for name, unit in summary["units"].items():
        k, g = unit["busy_ms_per_token"] * n, unit["host_gap_ms_per_token"] * n
        assert unit["wall_share"] == pytest.approx((k + g) / window)
        # Inverted, since a share near 1 would magnify the rounding without limit.
        for key, share in [("ceiling_gpu_share", k / busy), ("ceiling_wall", (k + g) / window)]:
            assert 1 / unit[key] == pytest.approx(1 - share, abs=2 * PRINTED_ERROR)
        if (share := (k + scale * g) / (n * plain)) < 1:
            assert 1 / unit["plain_ceiling_wall_est"] == pytest.approx(1 - share, abs=1e-6)
        else:
            assert unit["plain_ceiling_wall_est"] is None and unit["null_reasons"]
        roles = [role for role in summary["roles"].values() if role["unit"] == name]
        for key in ["dispatches_per_token", "busy_ms_per_token", "bytes_per_token"]:
            assert unit[key] == pytest.approx(sum(role[key] for role in roles))
    shares = [unit["wall_share"] for unit in summary["units"].values()]
    assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(1)


def test_the_bytes_are_those_of_the_benchmark(profiled):
    config, _, summary = profiled
    (row,) = penstock_json("bench", "--config", config, "-p", 0, "-n", N_STEPS, "--batch", BATCH)
    expected = row["gb_per_second"] * 1e9 / row["tokens_per_second"]
    assert summary["bytes_per_token"] == pytest.approx(expected, rel=1e-6)


def test_an_unfused_unit_has_a_dispatch_for_each_stage(profiled):
    config, _, fused = profiled
    unfused = penstock_json("profile", "--config", config, "-n", 2, "--unfused", "ssm")
    assert (fused["unfused"], unfused["unfused"]) == ("none", "ssm")
    assert fused["units"]["ssm"]["dispatches_per_token"] == 2 / BATCH
    assert unfused["units"]["ssm"]["dispatches_per_token"] == 2 * 3
    assert unfused["units"]["attention"]["dispatches_per_token"] == 1


def test_the_table_ranks_the_units(profiled):
    tables = penstock("profile", "--config", profiled[0], "-n", 2).stdout.decode().split("\n\n")
    rows = [line.split() for line in tables[1].splitlines()[1:]]
    shares = [float(row[1].rstrip("%")) for row in rows]
    assert {"ssm", "moe", "attention", "products", "sampler"} <= {row[0] for row in rows}
    assert shares == sorted(shares, reverse=True)


def test_the_perfetto_trace_covers_the_window(profiled):
    _, folder, summary = profiled
    assert json.loads((folder / "summary.json").read_text()) == summary
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    charged = [event for event in events if event["ph"] == "X" and event["tid"] == 1]
    for event, following in itertools.pairwise(charged):
        assert event["ts"] + event["dur"] == pytest.approx(following["ts"], abs=1e-4)
    by_unit = collections.Counter()
    for event in charged:
        by_unit[event["cat"]] += event["dur"] * 1e3 / summary["window_ns"]
    for name, unit in summary["units"].items():
        assert by_unit[name] == pytest.approx(unit["wall_share"], abs=1e-6)


def test_the_page_loads_nothing_and_keeps_names_as_text(profiled):
    _, folder, summary = profiled
    tags, attributes, text = collections.Counter(), set(), []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, pairs: (tags.update([tag]), attributes.update(dict(pairs)))
    parser.handle_data = text.append
    parser.feed((folder / "profile.html").read_text())
    assert not {"script", "link", "img"} & set(tags) and not {"src", "href"} & attributes
    assert HOSTILE_NAME in "".join(text) and "url(" not in "".join(text)
    assert tags["rect"] >= summary["dispatches_per_token"] * BATCH
    assert f"{summary['units']['ssm']['ceiling_wall']:.2f}x" in [piece.strip() for piece in text]


def test_bad_input_gets_one_line(profiled):
    config = ["--config", profiled[0]]
    assert_refused(penstock("profile"), "model")
    assert_refused(penstock("profile", *config, "-n", 0), "-n from 1")
    assert_refused(penstock("profile", *config, "-n", 4097), "-n from 1 to 4096")
    assert_refused(penstock("profile", *config, "--batch", "1,2"), "one batch size")
    assert_refused(penstock("profile", *config, "--device", "ref"), "ref")
    assert_refused(penstock("profile", *config, "-o", profiled[0]), "Not a directory")


# ---- profile report ----


def report_rows(*folders):
    result = penstock("profile", "report", *folders)
    assert result.returncode == 0, result.stderr
    totals, *units = result.stdout.decode().split("\n\n")[1:]
    blocks = {"totals": totals.splitlines()[1:]}
    blocks |= {block.split()[0]: block.splitlines()[1:] for block in units}
    return {
        (name, line.split()[0]): line.split()[1:] for name, rows in blocks.items() for line in rows
    }


def test_a_report_shows_a_dash_for_what_one_lacks(profiled, tmp_path):
    _, folder, summary = profiled
    lacking = json.loads(json.dumps(summary))
    del lacking["units"]["moe"], lacking["units"]["ssm"]["ceiling_wall"], lacking["tokens"]
    (tmp_path / "summary.json").write_text(json.dumps(lacking | {"later": 1}), encoding="utf-8-sig")
    rows = report_rows(tmp_path, folder / "summary.json")
    assert rows["totals", "tokens"] == ["-", "12"]
    assert rows["ssm", "ceiling_wall"] == ["-", f"{summary['units']['ssm']['ceiling_wall']:.2f}x"]
    assert rows["moe", "wall_share"][0] == "-" and "-" not in rows["ssm", "wall_share"]


def test_a_profile_of_version_1_opens_whole():
    stored = json.loads((STORED / "summary.json").read_text())
    assert stored["version"] == 1 and penstock_json("profile", "report", STORED) == [stored]
    assert report_rows(STORED)["ssm", "ceiling_wall"] == ["2.00x"]


def test_a_report_refuses_what_is_no_profile(tmp_path):
    assert_refused(penstock("profile", "report"), "folders")
    assert_refused(penstock("profile", "report", *[STORED] * 257), "1 to 256 folders")
    assert_refused(penstock("profile", "report", tmp_path), "summary.json", "No such")
    for text, word in [('{"version": 2}', "version is 2"), ('{"version": 1}', "units"), ("{", "")]:
        (tmp_path / "summary.json").write_text(text)
        assert_refused(penstock("profile", "report", STORED, tmp_path), "summary.json", word)


# ---- profile import ----

ORIGIN = 1_700_000_000_123_456_000  # too large for a double to keep its nanoseconds
STEP = [("scan<float, 4>(args)", 100, 200), ("product", 250, 650), ("scan_too", 850, 950)]
STEP += [("COPY", 955, 960), ('draw("x")', 960, 1000)]


def dispatches():
    """The stored run: two steps of 1,000 ns and one more, after other work and a slow step."""
    yield "repack", ORIGIN - 90_000, ORIGIN - 80_000
    for step in range(-1, 3):
        for name, start, end in STEP:
            stretch = 3 if step < 0 else 1
            origin = ORIGIN + 1000 * step * stretch
            yield name, origin + start * stretch, origin + end * stretch


def quoted(name):
    return '"' + name.replace('"', '""') + '"'


def rocprof_lines():
    yield '"Kind","Agent_Id","Kernel_Name","Correlation_Id","Start_Timestamp","End_Timestamp"'
    for name, start, end in dispatches():
        name = name.replace("COPY", "__amd_rocclr_copyBuffer")
        yield f'"KERNEL_DISPATCH",4,{quoted(name)},1,{start},{end}'


def nsight_lines():
    yield "Generating SQLite file report.sqlite from report.nsys-rep"
    yield "Processing [report.sqlite] with [cuda_gpu_trace.py]... "
    yield "Start (ns),Duration (ns),CorrId,GrdX,Bytes (MB),Device,Strm,Name"
    for name, start, end in dispatches():
        name = name.replace("COPY", "[CUDA memcpy Device-to-Host]")
        yield f"{start - ORIGIN + 10**6},{end - start},1,,,NVIDIA H100 (0),13,{quoted(name)}"


def import_lines(folder, lines, *flags, ending="\n", encoding="utf-8", run=STORED):
    (folder / "trace.csv").write_bytes(ending.join(lines).encode(encoding))
    return penstock("profile", "import", folder / "trace.csv", run, "--json", *flags)


@pytest.mark.parametrize("lines, tracer", [(rocprof_lines, "rocprofv3"), (nsight_lines, "Nsight")])
@pytest.mark.parametrize("ending, encoding", [("\n", "utf-8"), (",\r\n", "utf-8-sig")])
def test_an_imported_trace_gives_the_known_figures(tmp_path, lines, tracer, ending, encoding):
    flags = ["-o", tmp_path / "out"]
    result = import_lines(tmp_path, [*lines(), ""], *flags, ending=ending, encoding=encoding)
    summary = json.loads(result.stdout)
    assert (summary["window_ns"], summary["busy_ns"], summary["tokens"]) == (2000, 1290, 2)
    assert summary["tracer"].startswith(tracer) and summary["idle"] == "unknown"
    assert summary["host_gap_attribution_residual_ns"] == 0
    ssm = summary["units"]["ssm"]
    assert (ssm["dispatches_per_token"], ssm["ceiling_wall"]) == (2, 2)
    assert ssm["ceiling_gpu_share"] == pytest.approx(645 / 445)
    assert ssm["plain_ceiling_wall_est"] == pytest.approx(1 / (1 - (200 + 300 * 155 / 355) / 800))
    assert summary["roles"]["copy"]["busy_ms_per_token"] == pytest.approx(5e-6)
    assert len(list((tmp_path / "out").iterdir())) == 4


def test_the_rows_may_come_in_any_order(tmp_path):
    header, *rows = rocprof_lines()
    backwards = import_lines(tmp_path, [header, *reversed(rows)])
    assert json.loads(backwards.stdout)["busy_ns"] == 1290


def test_a_plain_run_writes_what_the_import_needs(profiled, tmp_path):
    plain = penstock_json("profile", "--config", profiled[0], "-n", 3, "--no-trace", "-o", tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["run.json"]
    names = json.loads((tmp_path / "run.json").read_text())["step"][:-1] + ["draw"]
    rows = [f"{10 * i},7,{name}" for i, name in enumerate(names * 5)]
    result = import_lines(tmp_path, ["Start (us),Duration (us),Name", *rows], run=tmp_path)
    summary = json.loads(result.stdout)
    assert summary["plain_ms_per_token"] == pytest.approx(plain["plain_ms_per_token"])
    assert summary["units"]["ssm"]["busy_ms_per_token"] == pytest.approx(2 * 0.007)
    assert summary["units"]["ssm"]["host_gap_us_per_dispatch"] == pytest.approx(3)


@pytest.mark.parametrize(
    "line, words",
    [
        ("K,4,product,1,5", ["line 9", "5 fields"]),
        ("K,4,product,1,soon,6", ["line 9", "Start_Timestamp", "soon"]),
        ("K,4,product,1,5,nan", ["line 9", "End_Timestamp"]),
        ("K,4,product,1,5,1e300", ["line 9", "End_Timestamp"]),
        ("K,4,product,1,7,6", ["line 9", "ends before"]),
        ('K,4,"product,1,5,6', ["line 9", "quote"]),
        ("," * 100 + "1", ["line 9", "fields"]),
        ("x" * 100_000, ["line 9", "long"]),
        ("", ["line 8", "repeat"]),
    ],
    ids=range(9),
)
def test_a_malformed_trace_gets_an_error_with_its_line(tmp_path, line, words):
    lines = list(rocprof_lines())
    lines[8] = line
    assert_refused(import_lines(tmp_path, lines), "trace.csv", *words)


def test_a_header_may_have_64_fields_and_follow_100_lines(tmp_path):
    def widened(n_notices, n_fields):
        lines = [line + ",x" * (n_fields - 6) for line in rocprof_lines()]
        return import_lines(tmp_path, ["A notice"] * n_notices + lines)

    assert json.loads(widened(100, 64).stdout)["busy_ns"] == 1290
    assert_refused(widened(101, 64), "at most 100 other lines")
    assert_refused(widened(100, 65), "up to 64 fields")


def test_a_trace_of_something_else_is_refused(tmp_path):
    lines = list(rocprof_lines())
    assert_refused(import_lines(tmp_path, lines[1:]), "line 1", "header")
    assert_refused(import_lines(tmp_path, lines, encoding="utf-16"), "line 1", "UTF-8")
    assert_refused(import_lines(tmp_path, []), "line 1")
    assert_refused(import_lines(tmp_path, lines[:-1]), "line 20", "cut short")
    assert_refused(import_lines(tmp_path, lines[:1] + lines[-5:]), "4 kernels")
    assert_refused(penstock("profile", "import", tmp_path / "trace.csv"), "folder")


@pytest.mark.parametrize(
    "change, word",
    [
        ({"step": ["unheard_of"]}, "step[0]"),
        ({"roles": {"<b>": {"unit": "ssm", "bytes_per_step": 0}}}, "name"),
        ({"window": {"steps": 0, "trailing_steps": 0}}, "steps"),
        ({"plain_ms_per_token": "fast"}, "plain_ms_per_token"),
        ({"version": None}, "version"),
    ],
)
def test_a_damaged_plain_run_is_refused(tmp_path, change, word):
    run = Path(shutil.copy(STORED / "run.json", tmp_path))
    run.write_text(json.dumps(json.loads(run.read_text()) | change))
    assert_refused(import_lines(tmp_path, rocprof_lines(), run=run), "run.json", word)
