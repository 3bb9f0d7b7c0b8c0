"""A model named without -m, and -m without a command."""

import pytest
from commands import assert_refused, penstock


@pytest.mark.parametrize("line", ["generate -p hi", "inspect", "bench", "profile", "quantize -o q"])
def test_the_model_may_follow_the_command(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command, *flags = line.split()
    assert b"./absent: no such folder" in penstock(command, "./absent", *flags).stderr


def test_a_later_word_is_no_model():
    assert_refused(penstock("generate", "-p", "two", "words"), 'unexpected argument "words"')
    assert_refused(penstock("generate", "./a", "-m", "./b"), "two models given")


def test_a_flag_is_not_taken_for_a_misspelt_rm():
    assert_refused(penstock("-m", "a/b"), "a command must come before -m")
