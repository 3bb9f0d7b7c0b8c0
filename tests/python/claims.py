"""Every setting has a test which shows that it changes behaviour. The test claims it:

    @pytest.mark.shows_effect("parallel", "max-queue")
    def test_a_full_queue_gets_503(tiny_model): ...

Each case of such a test fails unless it, or a fixture of it, started a program with those settings,
as flags or variables in any spelling. `case` makes a claim for one case alone. test_claims.py fails
for a setting that nothing claims. That the test's assertions turn on the setting is for its reader
to judge.
"""

import os
import re
import sys

import pytest
from commands import ENVIRONMENT
from paths import ROOT

# Effects that can't be seen from outside the process. The test must name the setting or its member.
C_CLAIMS = {
    "indexer-native-max-next-n": (
        "test_cpu_latent.c",
        "test_native_reads_keys_once_and_agrees_with_flattened",
    ),
}


def case(setting, *values):
    """A case for pytest.mark.parametrize that claims a setting."""
    return pytest.param(*values, marks=pytest.mark.shows_effect(setting), id=setting)


def read_spellings():
    """Each setting's flags and variables, from the tables that another test holds to the code's."""
    tables = (ROOT / "docs/settings.md").read_text().partition("<!-- make docs")[2]
    own, _, llama = tables.partition("## llama-server's flags")
    spellings = {}
    for row in re.findall(r"^\| `.*", own, re.M):
        name = re.match(r"\| (?:`-\w`, )?`(?:--)?([\w-]+)", row)[1]
        flags = re.findall(r"`(-[\w-]+)", row.split("|")[1])
        spellings[name] = {name, f"--{name}", *flags, *re.findall(r"`([A-Z_]+)`", row)}
    for row in re.findall(r"^\| `.*", llama, re.M):
        for name in re.findall(r"sets `([\w-]+)`", row):
            spellings[name] |= set(re.findall(r"[\w-]+", " ".join(row.split("|")[1:3])))
    return spellings


def names_given(arguments, environment):
    """Flags, the names in NAME=VALUE, and variables that not every test's programs have."""
    arguments = [arguments] if isinstance(arguments, str | bytes | os.PathLike) else arguments
    words = [word for argument in arguments for word in os.fsdecode(argument).split()]
    given = {word.split("=")[0] for word in words if word.startswith("-") or "=" in word}
    return given | {
        name for name, value in (environment or {}).items() if ENVIRONMENT.get(name) != value
    }


def is_claimed_in_c(setting, file, test):
    table = (ROOT / "src/base/setting_table.c").read_text()
    member = re.search(rf'ROW\("{setting}", \w+, (\w+)', table)[1]
    source = (ROOT / "tests/c" / file).read_text()
    body = re.search(rf"^static void {test}\(.*?^}}", source, re.M | re.S)
    return bool(body and re.search(rf'"{setting}"|[.>]{member}\b', body[0]))


def claims_of(item):
    return {name for mark in item.iter_markers("shows_effect") for name in mark.args}


class Claims:
    """The pytest plugin, which hears of every program that is started."""

    def __init__(self):
        self.spellings = read_spellings()
        self.claimed = set()
        self.launches = []  # what each was given
        self.given_by_fixture = {}
        sys.addaudithook(self.hear)

    def hear(self, event, details):
        if event == "subprocess.Popen":
            _, arguments, _, environment = details
            self.launches.append(names_given(arguments, environment))

    def given_since(self, start):
        return set().union(*self.launches[start:])

    def pytest_itemcollected(self, item):
        if not item.get_closest_marker("skip") and not item.get_closest_marker("xfail"):
            self.claimed |= claims_of(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef):
        start = len(self.launches)
        value = yield
        self.given_by_fixture[fixturedef.baseid, fixturedef.argname] = self.given_since(start)
        return value

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        start = len(self.launches)
        result = yield
        given = self.given_since(start)
        for (scope, fixture), names in self.given_by_fixture.items():
            if item.nodeid.startswith(scope) and fixture in item.fixturenames:
                given |= names
        for name in sorted(claims_of(item)):
            if not given & self.spellings.get(name, set()):
                pytest.fail(f"the test claims {name}, but gave no program such a setting", False)
        return result
