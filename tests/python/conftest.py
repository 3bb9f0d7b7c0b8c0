"""Servers that the tests share. serving.py describes them."""

import claims
import embedders
import pytest
from commands import CHAT_MODEL, trained
from serving import Server, write_tiny_model


def pytest_configure(config):
    config.pluginmanager.register(claims.Claims(), "claims")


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
