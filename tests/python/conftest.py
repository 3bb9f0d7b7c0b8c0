"""How pytest runs, and the fixtures that tests share. serving.py describes the servers."""

# ruff: noqa: E402
import os

# Before NumPy and torch load. On tiny models further threads only spin, and the oracles' sums would
# depend on the number of cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import gc

import claims
import embedders
import pytest
from commands import CHAT_MODEL, ENVIRONMENT, trained
from serving import Server, write_tiny_model


def pytest_configure(config):
    config.pluginmanager.register(claims.Claims(), "claims")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make a million objects that stay. A search through them for garbage would hold
    up whichever test it met, while that test's server ran on."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture
def small_device(monkeypatch):
    """For tests of bench and profile, whose bandwidth test otherwise takes 1 GiB and a second."""
    monkeypatch.setitem(ENVIRONMENT, "PENSTOCK_DEVICE_MEMORY", "32MiB")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A folder with a ChatML template that has <think> and <tool_call>."""
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def scripted_session(tiny_model):
    with Server(tiny_model, "--alias", "tiny", "--parallel", 8, scripted=True) as server:
        yield server


@pytest.fixture
def scripted(scripted_session):
    """The scripted server on the tiny model. It says "Hello" until it is given a script."""
    scripted_session.script("Hello")
    return scripted_session


@pytest.fixture(scope="session")
def tiny(tiny_model):
    """The real server on the tiny model, which babbles."""
    with Server(tiny_model, "--alias", "tiny", "--parallel", 32, "--ctx-size", 4096) as server:
        yield server


@pytest.fixture(scope="session")
def smollm():
    """The real server on SmolLM2-135M-Instruct."""
    flags = ["--alias", "smollm", "--parallel", 4, "--ctx-size", 4096]
    with Server(trained(CHAT_MODEL), *flags) as server:
        yield server


@pytest.fixture(scope="session")
def tiny_embedder(tmp_path_factory):
    """A BERT that pools by the mean, with a limit of 48 tokens and a prompt named "query"."""
    return embedders.write_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="session")
def tiny_reranker(tmp_path_factory):
    """A BERT with a classifier, and a limit of 48 tokens."""
    return embedders.write_reranker(tmp_path_factory.mktemp("reranker"))
