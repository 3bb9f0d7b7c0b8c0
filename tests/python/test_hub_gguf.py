"""OWNER/NAME:QUANT, against a mock hub and huggingface_hub's own cache."""

import shutil

import pytest
import test_hub
from huggingface_hub import hf_hub_download, scan_cache_dir, snapshot_download
from paths import PENSTOCK
from test_hub import NAME, NEEDED, files_under, layout

hub, user = test_hub.hub, test_hub.user  # the fixtures

SPLIT = [f"Q6_K/tiny-Q6_K-0000{part}-of-00003.gguf" for part in (1, 2, 3)]
FILES = [
    "mmproj-F16.gguf",
    "mmproj-tiny-Q5_0.gguf",
    "imatrix_unsloth.gguf",
    "tiny-BF16.gguf",
    "tiny-model.f16.gguf",
    "tiny-UD-Q4_K_M.gguf",
    "tiny-Q4_K_M.gguf",
    "tiny-UD-Q4_K_XL.gguf",
    "tiny-IQ4_NL.gguf",
    "tiny_q4_0.gguf",
    "tiny 1+1 é-Q8_0-imat.gguf",
    "Q3_K_S/tiny.gguf",
    "plain.gguf",
    *reversed(SPLIT),
]


def publish(hub, names=FILES, **others):
    """Each file holds its name."""
    return hub.publish(NAME, {name: name.encode() for name in names} | others)


@pytest.fixture(autouse=True)
def _published(hub):
    publish(hub, **{"config.json": b"{}"})


def held(user):
    """The blobs' contents."""
    return sorted(path.read_text() for path in (user.repository / "blobs").iterdir())


@pytest.mark.parametrize(
    ("ending", "files"),
    [
        ("", ["tiny-Q4_K_M.gguf"]),
        (":q4_k_m", ["tiny-Q4_K_M.gguf"]),
        (":UD-Q4_K_M@main", ["tiny-UD-Q4_K_M.gguf"]),
        ("@main:Q4_K_XL", ["tiny-UD-Q4_K_XL.gguf"]),
        (":F16", ["tiny-model.f16.gguf"]),
        (":Q4_0", ["tiny_q4_0.gguf"]),
        (":Q8_0", ["tiny 1+1 é-Q8_0-imat.gguf"]),
        (":Q3_K_S", ["Q3_K_S/tiny.gguf"]),
        (":plain.gguf", ["plain.gguf"]),
        (":Q6_K", SPLIT),
    ],
)
def test_a_quant_fetches_its_own_files_once(hub, user, ending, files):
    path = user.resolve(NAME + ending)
    assert (path.read_text(), held(user)) == (files[0], files)
    assert user.notices.startswith(f"downloading {NAME}:")
    hub.requests.clear()
    assert user.resolve(NAME + ending) == path and hub.requests == []


@pytest.mark.parametrize("quant", ["Q4_K", "Q4_NL", "Q5_0", "K_M", "mmproj-F16.gguf"])
def test_an_unknown_quant_lists_the_others(user, quant):
    others = (
        "BF16, F16, UD-Q4_K_M, Q4_K_M, UD-Q4_K_XL, IQ4_NL, Q4_0, Q8_0, Q3_K_S, plain.gguf, Q6_K"
    )
    assert user.resolve_error(f"{NAME}:{quant}").endswith(f"there is no {quant}, only {others}")
    assert not user.cache.exists()


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["a-Q2_K.gguf", "a-F16.gguf", "a-Q8_0.gguf"], "a-Q8_0.gguf"),
        (["a-IQ1_S.gguf", "a-mxfp4.gguf"], "a-mxfp4.gguf"),
        (["mmproj.gguf", "a-model.gguf"], "a-model.gguf"),
    ],
)
def test_the_default_without_q4_k_m(hub, user, names, chosen):
    publish(hub, names)
    assert user.download().name == chosen


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (NEEDED, "has no GGUF files"),
        (SPLIT[:2], f"the part {SPLIT[2]} is missing"),
        (["../up-Q6_K.gguf", "/root-Q6_K.gguf", "a/../../Q6_K.gguf"], "has no GGUF files"),
    ],
)
def test_a_quant_that_cannot_be_had(hub, user, names, message):
    publish(hub, names)
    assert message in user.download_error(NAME + ":Q6_K")
    assert not user.cache.exists()


def test_a_checkpoint_comes_before_gguf_files_whatever_is_cached(hub, user):
    publish(hub, **NEEDED)
    snapshot = user.resolve(NAME + ":Q4_K_M").parent
    assert user.resolve() == snapshot and files_under(snapshot).items() > NEEDED.items()


def test_a_name_means_the_same_whatever_is_cached(hub, user):
    user.resolve(NAME + ":UD-Q4_K_M")
    user.variables["HF_HUB_OFFLINE"] = "1"
    for name in (NAME, NAME + ":Q4_K_M"):
        assert "no complete copy in the cache, which has UD-Q4_K_M: " in user.resolve_error(name)
    del user.variables["HF_HUB_OFFLINE"]
    assert user.resolve().name == "tiny-Q4_K_M.gguf"


def test_the_cache_is_shared_with_huggingface_hub(hub, user, tmp_path):
    ours = user.download(NAME + ":Q6_K")
    theirs = tmp_path / "theirs"
    user.python_client(snapshot_download, allow_patterns=SPLIT, cache_dir=theirs)
    assert layout(user.repository) == layout(theirs / user.repository.name)
    assert scan_cache_dir(user.cache).warnings == []

    shutil.rmtree(user.cache)
    paths = [user.python_client(hf_hub_download, name) for name in ["tiny_q4_0.gguf", *SPLIT[:2]]]
    hub.requests.clear()
    assert user.resolve(NAME + ":Q4_0") == paths[0] and hub.requests == []
    user.variables["HF_HUB_OFFLINE"] = "1"
    assert "no complete copy" in user.resolve_error(NAME + ":Q6_K")
    del user.variables["HF_HUB_OFFLINE"]
    assert user.resolve(NAME + ":Q6_K") == ours and hub.downloads() == [0]


def test_a_newer_commit_leaves_the_other_quants_in_use(hub, user):
    first = user.resolve(NAME + ":Q6_K").parents[1]
    newer = publish(hub, **{"tiny_q4_0.gguf": b"newer", "tiny-Q2_K.gguf": b"added"})
    assert user.resolve(NAME + ":Q4_0") == first / "tiny_q4_0.gguf"
    assert user.resolve(NAME + ":Q2_K").parent.name == newer
    user.variables["HF_HUB_OFFLINE"] = "1"
    assert user.resolve(NAME + ":Q6_K").parents[1].name == newer
    del user.variables["HF_HUB_OFFLINE"]
    assert user.resolve(NAME + ":Q4_0").read_text() == "newer"


def test_list_and_rm(hub, user):
    publish(hub, **{"tiny-BF16.gguf": b"tiny_q4_0.gguf"})  # one blob under two names
    for quant in ("Q6_K", "Q4_0", "BF16"):
        user.download(f"{NAME}:{quant}")
    assert user.succeeds(PENSTOCK, "list").endswith("  main (Q6_K, BF16, Q4_0)")
    assert "not in the cache" in user.fails(PENSTOCK, "rm", NAME + ":Q4_K_M")
    assert f"name it as {NAME}:Q4_0" in user.fails(PENSTOCK, "rm", NAME + ":Q4_0@main")
    for quant in ("q6_k", "BF16"):
        user.succeeds(PENSTOCK, "rm", f"{NAME}:{quant}")
    assert (user.listing()[0]["quants"], held(user)) == (["Q4_0"], ["tiny_q4_0.gguf"])
    user.succeeds(PENSTOCK, "rm", NAME + ":Q4_0")
    assert user.listing() == []


@pytest.mark.parametrize("name", ["models/tiny.gguf", "./my/tiny.gguf"])
def test_a_file_that_is_not_there(user, name):
    assert "no such file" in user.resolve_error(name).lower()


def test_the_hub_is_not_asked_for_a_file_that_a_folder_here_lacks(hub, user):
    hub.publish("models/tiny.gguf", {"tiny-Q8_0.gguf": b"weights"})
    (user.home / "models").mkdir()
    assert "No such file" in user.resolve_error("models/tiny.gguf") and hub.requests == []
    assert user.resolve("models/tiny.gguf:tiny-Q8_0.gguf").read_bytes() == b"weights"
    (user.home / "models").rmdir()
    assert user.resolve("models/tiny.gguf").read_bytes() == b"weights"
