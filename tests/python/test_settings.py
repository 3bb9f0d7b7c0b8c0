"""How variables and flags are read, as `penstock settings` shows it."""

import json
import re
import subprocess

import pytest
from commands import ENVIRONMENT
from paths import PENSTOCK, ROOT
from serving import Server

CAP = "PENSTOCK_DEQUANT_CACHE_MAX_BYTES"


def run(*arguments, **variables):
    command = [PENSTOCK, *map(str, arguments)]
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)


def listed(*flags, **variables):
    """The rows by name, and the notices."""
    result = run("settings", "--json", *flags, **variables)
    assert result.returncode == 0, result.stderr
    return {row["name"]: row for row in json.loads(result.stdout)}, result.stderr


def row_of(variable, text):
    rows, notices = listed(**{variable: text})
    (row,) = [row for row in rows.values() if row["env"] == variable]
    return row, notices


def test_every_row_of_the_page_is_listed_at_its_default():
    rows, notices = listed()
    page = (ROOT / "docs/settings.md").read_text().split("-->")[1].split("## llama")[0]
    assert set(rows) == set(re.findall(r"^\| (?:`-\w`, )?`(?:--)?([\w-]+)", page, re.M))
    assert not notices and rows.pop("json")["source"] == "flag"
    for row in rows.values():
        assert list(row) == ["name", "env", "value", "default", "source"]
        assert (row["value"], row["source"]) == (row["default"], "default"), row


def test_a_flag_goes_over_a_variable_and_the_source_says_so():
    rows, _ = listed("-t", 3, PENSTOCK_THREADS="2", PENSTOCK_PORT="8080", PENSTOCK_TOP_K="5")
    keys = ["env", "value", "default", "source"]
    assert [[rows[name][key] for key in keys] for name in ["threads", "port", "top-k", "raw"]] == [
        ["PENSTOCK_THREADS", 3, 0, "flag"],
        ["PENSTOCK_PORT", 8080, 8080, "env"],
        ["PENSTOCK_TOP_K", 5, None, "env"],
        [None, False, False, "default"],
    ]


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        (f"--seed {2**64 - 1}", "seed", 2**64 - 1),
        ("--temp 0.7", "temperature", 0.7),
        ("--device CUDA", "device", "cuda"),
        ("--unfused graphs,ssm", "unfused", "ssm,graphs"),
        ("--batch 1,8", "batch", [1, 8]),
        ("--ab a b", "ab", ["a", "b"]),
        ("-l 5+1.5 -l 6-inf", "logit-bias", ["5+1.5", "6-inf"]),
        ("--dry-sequence-breaker a --dry-sequence-breaker b", "dry-sequence-breaker", ["a", "b"]),
        ("--device-memory 12GiB", "device-memory", 12 << 30),
        # llama.cpp's spellings
        ("-ngl 0", "gpu-layers", 0),
        ("--n-gpu-layers=20", "gpu-layers", 20),
        ("--gpu-layers all", "gpu-layers", 9999),
        ("-ngl 5 -ngl auto", "gpu-layers", -1),
        ("-ncmoe 7", "n-cpu-moe", 7),
        ("-cmoe", "n-cpu-moe", 9999),
        ("-ctk q8_0", "cache-type-k", "q8_0"),
        ("-ctv q8_0", "cache-type-v", "q8_0"),
        ("-ctv q8_0 -ctv bf16", "cache-type-v", "f16"),
        ("--rope-scaling yarn", "rope-scaling", "yarn"),
        ("--rope-scale 4", "rope-scale", 4),
        ("--rope-freq-scale 0.25", "rope-scale", 4),
    ],
)
def test_a_flags_value_is_listed(flags, name, value):
    rows, notices = listed(*flags.split())
    assert (rows[name]["value"], rows[name]["source"], notices) == (value, "flag", "")


@pytest.mark.parametrize("command", ["run", "generate", "serve", "bench", "profile", "inspect"])
def test_each_command_that_places_a_model_takes_llama_cpps_spellings(command):
    flags = "-ngl all --n-gpu-layers auto -ncmoe 2 -cmoe --cpu-moe -ctk q8_0 -ctv bf16 -ctv"
    result = run(command, *flags.split(), "last")
    assert result.returncode == 2 and 'invalid -ctv="last"' in result.stderr


def test_the_table_has_a_line_for_each_setting():
    result = run("settings", "--system", "two\nlines", PENSTOCK_THREADS="3")
    header, *lines = (line.split() for line in result.stdout.splitlines())
    assert header == ["NAME", "ENV", "SOURCE", "VALUE", "DEFAULT"]
    assert [line[0] for line in lines] == list(listed()[0])
    assert ["threads", "PENSTOCK_THREADS", "env", "3", "0"] in lines
    assert ["seed", "PENSTOCK_SEED", "default", "-", "random"] in lines


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_secrets_are_never_printed(form):
    names = ["PENSTOCK_API_KEY", "PENSTOCK_API_KYE", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]
    variables = dict.fromkeys(names, "s3cret") | {"HF_ENDPOINT": "https://me:s3cret@hub.invalid/a"}
    for flags in [[], ["--api-key", "s3cret", "--hf-token", "s3cret"]]:
        result = run("settings", *form, *flags, **variables)
        assert result.stdout.count("(hidden)") == 3 and "hub.invalid" in result.stdout
        assert "s3cret" not in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("variable", "text", "default"),
    [
        *[(CAP, text, "268435456") for text in ["-1", "12abc", str(2**64), "0x10", '"1G"']],
        *[("PENSTOCK_ACTIVATION_MULT", text, "2.0") for text in ["0", "-1", "nan", "inf", "1e999"]],
        *[("PENSTOCK_HEADROOM_FACTOR", text, "1.2") for text in ["0.99", "1,5", "0x2"]],
        ("PENSTOCK_SAMPLING_REJECTION", "maybe", "on"),
        ("PENSTOCK_PARALLEL", "4097", "0"),
    ],
)
def test_an_invalid_variable_gets_one_line_and_the_default(variable, text, default):
    row, notices = row_of(variable, text)
    start, end = (
        f'ignoring invalid {variable}="{text}" (expected ',
        f"); using the default {default}",
    )
    assert re.fullmatch(f"{re.escape(start)}.+{re.escape(end)}\n", notices)
    assert (row["value"], row["source"]) == (row["default"], "default")
    assert row["value"] == (True if default == "on" else float(default))


@pytest.mark.parametrize(
    ("variable", "text", "value"),
    [
        (CAP, "0", 0),
        (CAP, "512MiB", 512 << 20),
        (CAP, " 2G\r", 2 << 30),
        ("PENSTOCK_ACTIVATION_MULT", "1e-3", 0.001),
        ("PENSTOCK_ACTIVATION_MULT", "1e30", 1e30),
        ("PENSTOCK_HEADROOM_FACTOR", "1\r", 1),
        ("PENSTOCK_HOST", "::1 \r", "::1"),
        *[("PENSTOCK_TEMPERATURE_FIRST", text, True) for text in ["1", "On", "TRUE", "yes", "Y"]],
        *[("PENSTOCK_SAMPLING_REJECTION", text, False) for text in ["0", "OFF", "False", "No\r"]],
    ],
)
def test_a_variable_is_read_as_people_type_it(variable, text, value):
    row, notices = row_of(variable, text)
    assert (row["value"], row["source"], notices) == (value, "env", "")


def test_an_empty_line_of_an_env_file_sets_nothing():
    row, notices = row_of("PENSTOCK_HOST", "\r")
    assert (row["source"], notices) == ("default", "")


@pytest.mark.parametrize(
    ("variable", "advice"),
    [
        ("PENSTOCK_THREDS", "did you mean PENSTOCK_THREADS?"),
        ("penstock_threads", "did you mean PENSTOCK_THREADS?"),
        ("PENSTOCK_DEQUANT_CACHE_BYTES", f"did you mean {CAP}?"),
        ("PENSTOCK_HEADROOM", "did you mean PENSTOCK_HEADROOM_FACTOR?"),
        ("PENSTOCK_N_GPU_LAYERS", "did you mean PENSTOCK_GPU_LAYERS?"),
        ("PENSTOCK_HUB_TOKEN", "did you mean HF_TOKEN?"),
        ("PENSTOCK_MODEL", "did you mean the flag --model?"),
        ("PENSTOCK_ZZZZZZ", "see 'penstock settings'"),
    ],
)
def test_an_unknown_variable_gets_the_nearest_name(variable, advice):
    _, notices = listed(**{variable: "1", "PENSTOCK_BINARY": "the Python package's"})
    assert notices == f"ignoring unknown variable {variable}; {advice}\n"


@pytest.mark.usefixtures("small_device")
def test_each_notice_comes_once_however_many_engines_start(tiny_model):
    variables = {CAP: "12abc", "PENSTOCK_THREDS": "1"}
    bench = ["bench", "-m", tiny_model, "-p", 0, "-n", 2, "--ab", "", "-ctk f16"]
    result = run(*bench, **ENVIRONMENT | variables)
    assert result.returncode == 0, result.stderr
    with Server(tiny_model, environment=variables) as server:
        for log in [result.stderr, server.log]:
            assert re.findall(r"ignoring .*?(PENSTOCK_\w+)", log) == list(variables)


def test_llama_servers_variables_are_read_like_any_other(tmp_path):
    # Each is invalid, so that its notice names the range and default of the setting that it feeds.
    endings = {
        "LLAMA_ARG_ROPE_SCALING_TYPE": "none, linear, yarn); using the default auto",
        "LLAMA_ARG_ROPE_SCALE": "1 to 1024); using the default (the config's)",
        "LLAMA_ARG_ROPE_FREQ_SCALE": "1 to 1024); using the default (the config's)",
        "LLAMA_ARG_N_GPU_LAYERS": "using the default -1",
        "LLAMA_ARG_N_CPU_MOE": "using the default -1",
        "LLAMA_ARG_CPU_MOE": "on or off); using the default -1",
        "LLAMA_ARG_CACHE_TYPE_K": "q8_0); using the default f16",
        "LLAMA_ARG_CACHE_TYPE_V": "q8_0); using the default f16",
        "PENSTOCK_THREADS": "); using LLAMA_ARG_THREADS",
    }
    variables = dict.fromkeys(endings, "x") | {"LLAMA_ARG_THREADS": "2\r"}
    *notices, error = run("serve", **variables).stderr.splitlines()
    assert "no model given" in error
    for notice, (variable, ending) in zip(notices, endings.items(), strict=True):
        assert notice.startswith(f'ignoring invalid {variable}="x"') and notice.endswith(ending)
