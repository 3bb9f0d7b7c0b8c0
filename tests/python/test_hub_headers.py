"""inspect on a hub name: the plan of the same folder, from the config and headers alone."""

import json
import re
import struct

import gguf_files
import hybrids
import latents
import pytest
from checkpoints import LLAMA, llama_tensors, write_model
from mock_hub import MockHub
from paths import DRIVERS, PENSTOCK
from test_hub import INDEX, NAME, User, contents, sharded
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WEIGHTS = "model.safetensors"
TIED = LLAMA | {"tie_word_embeddings": True}


def write_stored_tie(folder):
    tensors = llama_tensors()
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    return write_model(folder, TIED, tensors)


MODELS = {
    "dense": write_model,
    "stored-tie": write_stored_tie,
    "hybrid": lambda folder: hybrids.write_random(folder, hybrids.GRANITE),
    "sharded": latents.Checkpoint(latents.V3).write,
    "mlx": latents.Checkpoint(latents.GLM52, "4bit-heads").write,
    "fp8": latents.Checkpoint(latents.V32, "fp8").write,
}


@pytest.fixture
def hub():
    hub = MockHub()
    yield hub
    hub.close()


@pytest.fixture
def user(hub, tmp_path):
    return User(hub, tmp_path / "home")


@pytest.fixture
def dense(hub, tmp_path):
    return publish(hub, write_model(tmp_path / "dense"))


def publish(hub, folder, name=NAME, revision="main"):
    tokenizer = Tokenizer(models.BPE({"a": 0}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    hub.publish(name, contents(folder), revision)
    return folder


def inspect(user, model, *settings, purpose="inspect"):
    """The plan, the speculation and the device, as drivers/opened.c prints them."""
    return user.succeeds(DRIVERS / "opened", purpose, f"model={model}", "device=cpu", *settings)


def load(user, model, *settings):
    return inspect(user, model, *settings, purpose="load")


def printed_weights(user, model):
    """The command's other figures depend on the memory that is free."""
    output = user.succeeds(PENSTOCK, "inspect", "-m", model, "--device", "cpu")
    return re.search(r"^ *weights.*\d.*", output, re.IGNORECASE | re.MULTILINE)[0]


def inspect_error(user, model=NAME):
    return user.fails(PENSTOCK, "inspect", "-m", model, "--device", "cpu")


def header_bytes(content):
    return 8 + struct.unpack_from("<Q", content)[0]


def sent_by_storage(hub):
    return sum(request.n_sent for request in hub.requests if request.at_storage)


@pytest.mark.parametrize("model", MODELS)
def test_a_name_gives_what_its_folder_does_from_its_headers(hub, user, model, tmp_path):
    folder = publish(hub, MODELS[model](tmp_path / "model"))
    expected = load(user, folder)
    (folder / "tokenizer.json").write_text("never read")
    assert inspect(user, folder) == expected
    assert hub.requests == []
    assert inspect(user, NAME) == expected

    shards = {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}
    asked = {r.path.rsplit("/", 1)[1] for r in hub.requests if not r.path.startswith("/api/")}
    assert asked - {INDEX} == {"config.json", *shards}
    needed = sum(map(header_bytes, shards.values()))
    # A shard's first request guesses, from the header before it, an eighth more than that one's.
    assert needed <= sent_by_storage(hub) <= (needed if len(shards) == 1 else needed * 17 / 8)
    assert len(hub.downloads()) <= 1.5 * len(shards) + 1
    assert len({request.connection for request in hub.requests}) == 2  # the hub and its storage
    assert printed_weights(user, NAME) == printed_weights(user, folder)
    assert not user.cache.exists()


@pytest.mark.parametrize("split_max_tensors", [0, 8])
def test_a_quant_gives_what_its_file_does_from_its_headers(hub, user, split_max_tensors, tmp_path):
    config = LLAMA | {"intermediate_size": 4096}
    model = gguf_files.llama(write_model(tmp_path / "source", config, llama_tensors(config)))
    model = model.changed({"tokenizer.ggml.model": "none"})
    path = model.write(tmp_path / "tiny-F32.gguf", split_max_tensors=split_max_tensors)
    files = {f"F32/{name}": content for name, content in contents(tmp_path).items()}
    hub.publish(NAME, files)
    assert inspect(user, NAME + ":f32") == load(user, path)
    assert sent_by_storage(hub) < sum(map(len, files.values())) / 4
    assert not user.cache.exists()
    assert load(user, NAME) == load(user, path)


def test_an_mtp_layer_and_a_draft_model_count(hub, user, tmp_path):
    target = publish(hub, MODELS["sharded"](tmp_path / "target"))
    draft = publish(hub, MODELS["hybrid"](tmp_path / "draft"), "acme/draft")
    with_mtp, without = inspect(user, NAME), inspect(user, NAME, "speculate=off")
    with_draft = inspect(user, NAME, "draft-model=acme/draft")
    assert with_draft == load(user, target, f"draft-model={draft}")
    assert len({with_mtp, without, with_draft}) == 3
    assert not user.cache.exists()


def test_a_stored_head_is_taken_to_be_tied_if_the_config_says_so(hub, user, tmp_path):
    untied = publish(hub, write_model(tmp_path / "untied", TIED))
    assert inspect(user, NAME) == inspect(user, write_stored_tie(tmp_path / "tied"))
    assert inspect(user, NAME) != inspect(user, untied) == load(user, untied)


@pytest.mark.parametrize("is_confirmed", [True, False])
def test_a_cached_model_needs_no_network(hub, user, dense, is_confirmed):
    user.download()
    for record in [] if is_confirmed else user.repository.glob(".no_exist/*/*.json"):
        record.unlink()
    hub.requests.clear()
    assert inspect(user, NAME) == inspect(user, dense)
    assert hub.requests == []


def test_a_revision(hub, user, dense, tmp_path):
    other = publish(hub, MODELS["hybrid"](tmp_path / "other"), revision="refs/pr/1")
    assert inspect(user, f"{NAME}@refs/pr/1") == inspect(user, other) != inspect(user, dense)


def test_the_token_goes_to_the_hub_alone(hub, user, dense):
    hub.required_token = "hf_example"
    assert inspect_error(user) == user.resolve_error()
    user.variables["HF_TOKEN"] = "hf_example"
    hub.requests.clear()
    assert inspect(user, NAME) == inspect(user, dense)
    seen = {(request.at_storage, request.authorization) for request in hub.requests}
    assert seen == {(False, "Bearer hf_example"), (True, None)}


@pytest.mark.usefixtures("dense")
@pytest.mark.parametrize(
    "fault", ["name", "revision", "offline", "storage", "gguf", "path", "gone"]
)
def test_refusals_are_those_of_a_download(hub, user, fault):
    name = {"name": "acme/unknown", "revision": f"{NAME}@v9"}.get(fault, NAME)
    repositories = {
        "gguf": {"tiny-00001-of-00002.gguf": b""},
        "path": sharded("../up.safetensors"),
        "gone": sharded() | {INDEX: b'{"weight_map": {"a": "gone"}}'},
    }
    if fault in repositories:
        hub.publish(NAME, repositories[fault])
    if fault == "offline":
        user.variables["HF_HUB_OFFLINE"] = "1"
    if fault == "storage":
        hub.tamper = lambda request, reply: request.at_storage and setattr(reply, "status", 403)
    assert inspect_error(user, name) == user.resolve_error(name)


def test_another_family_is_refused_before_any_header(hub, user, tmp_path):
    publish(hub, write_model(tmp_path / "model", LLAMA | {"model_type": "t5"}))
    assert f'{NAME}/config.json: model_type is "t5"' in inspect_error(user)
    assert hub.downloads() == []


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:-1],
        lambda content: content[:100],
        lambda content: content[:3],
        lambda content: b"\xff" * 8 + content[8:],
        lambda content: content.replace(b"model.norm", b"model.form"),
    ],
)
def test_a_damaged_file_is_refused_as_in_a_folder(hub, user, dense, damage):
    (dense / WEIGHTS).write_bytes(damage((dense / WEIGHTS).read_bytes()))
    publish(hub, dense)
    assert inspect_error(user) == inspect_error(user, dense).replace(str(dense), NAME)


def test_a_config_with_a_byte_order_mark(hub, user, dense):
    (dense / "config.json").write_text(json.dumps(LLAMA), encoding="utf-8-sig")
    assert inspect(user, publish(hub, dense)) == inspect(user, NAME)


def test_a_server_that_ignores_the_range_is_cut_off(hub, user, tmp_path):
    config = LLAMA | {"vocab_size": 200_000}
    folder = publish(hub, write_model(tmp_path / "large", config, llama_tensors(config)))
    content = (folder / WEIGHTS).read_bytes()

    def send_all(request, reply):
        if request.at_storage:
            reply.status, reply.headers, reply.body = 200, {}, content

    hub.tamper = send_all
    assert inspect(user, NAME) == inspect(user, folder)
    assert sent_by_storage(hub) < len(content) / 4  # of 102 MB; sockets buffer a few
    assert printed_weights(user, NAME) == printed_weights(user, folder)


def test_a_broken_connection_is_resumed(hub, user, dense):
    hub.tamper = lambda request, reply: request.at_storage and setattr(reply, "cut_after", 1500)
    assert inspect(user, NAME) == inspect(user, dense)
    assert hub.downloads() == [0, 8, 1508]


def test_a_range_without_the_files_size(hub, user, dense):
    def hide_size(request, reply):
        if "Content-Range" in reply.headers:
            reply.headers["Content-Range"] = reply.headers["Content-Range"].split("/")[0] + "/*"

    hub.tamper = hide_size
    assert inspect(user, NAME) == inspect(user, dense)


@pytest.mark.usefixtures("dense")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"body": b"1234"}, "ended after 4 of 8 bytes"),
        ({"headers": {"Content-Range": "bytes 5-12/99"}}, "when asked for"),
    ],
)
def test_another_range_than_was_asked_for(hub, user, change, message):
    hub.tamper = lambda request, reply: request.at_storage and vars(reply).update(change)
    assert message in inspect_error(user)
