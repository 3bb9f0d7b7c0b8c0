"""Every setting is claimed by a test, and a claim can't be made for nothing. See claims.py."""

import os
import re
import subprocess
import sys

import claims
import pytest
from paths import ROOT

FALSE_CLAIMS = """
import subprocess
import pytest
from commands import ENVIRONMENT
from test_claims import test_every_setting_is_claimed

@pytest.fixture(scope="module")
def started():
    subprocess.run(["true", "-ngl", "1"])

@pytest.mark.shows_effect("top-k", "hub-token", "gpu-layers")
def test_given(started):
    subprocess.run(["true", "--top-k=1"], env=ENVIRONMENT | {"HF_TOKEN": "given"})

@pytest.mark.shows_effect("gpu-layers")
def test_given_by_an_earlier_start_of_its_fixture(started):
    pass

@pytest.mark.shows_effect("gpu-layers")
def test_given_only_by_others():
    subprocess.run(["true", "--top-k=1"])

@pytest.mark.shows_effect("threads")
def test_given_to_every_program():
    subprocess.run(["true"], env=ENVIRONMENT)

@pytest.mark.shows_effect("no-such")
def test_no_setting():
    subprocess.run(["true", "--no-such"])

@pytest.mark.skip
@pytest.mark.shows_effect("top-p")
def test_never_run():
    pass
"""


def test_every_setting_is_claimed(pytestconfig):
    if pytestconfig.args_source != pytest.Config.ArgsSource.TESTPATHS:
        pytest.skip("needs every test collected: name no file, as in `pytest -k is_claimed`")
    plugin = pytestconfig.pluginmanager.get_plugin("claims")
    in_c = {name for name, test in claims.C_CLAIMS.items() if claims.is_claimed_in_c(name, *test)}
    unclaimed = set(plugin.spellings) - plugin.claimed - in_c
    assert not unclaimed, f"no test shows an effect of: {' '.join(sorted(unclaimed))}"


def test_false_and_missing_claims_fail(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\ntestpaths = .\nmarkers = shows_effect\n")
    (tmp_path / "conftest.py").write_text(
        "import claims\n"
        "def pytest_configure(config): config.pluginmanager.register(claims.Claims(), 'claims')\n"
    )
    (tmp_path / "test_false.py").write_text(FALSE_CLAIMS)
    variables = {"PYTHONPATH": str(ROOT / "tests/python"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-v"]
    output = subprocess.run(
        command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True
    ).stdout
    assert dict(re.findall(r"::test_(\w+) .*?([A-Z]+ED)", output)) == {
        "every_setting_is_claimed": "FAILED",
        "given": "PASSED",
        "given_by_an_earlier_start_of_its_fixture": "PASSED",
        "given_only_by_others": "FAILED",
        "given_to_every_program": "FAILED",
        "no_setting": "FAILED",
        "never_run": "SKIPPED",
    }
    unclaimed = re.search(r"E +AssertionError: no test shows an effect of: (.*)", output)[1].split()
    assert "top-p" in unclaimed and "top-k" not in unclaimed


def test_a_claim_in_c_needs_a_test_that_sets_the_setting():
    assert claims.is_claimed_in_c("top-k", "test_settings.c", "each_type_is_read")
    assert not claims.is_claimed_in_c("port", "test_settings.c", "each_type_is_read")
    assert not claims.is_claimed_in_c("top-k", "test_settings.c", "no_such_test")
