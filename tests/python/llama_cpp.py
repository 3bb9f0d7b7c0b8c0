"""llama.cpp's converter and programs, from scripts/llama-cpp.sh.

As a program, it runs the converter once for each list of arguments on its input. That is a process
of its own, because the converter comes with another version of the gguf package.
"""

import functools
import json
import subprocess
import sys
from pathlib import Path

from paths import ROOT

# The converter knows a tokenizer's way of splitting only by a list of the published ones.
TINY_TOKENIZER_BYTES = 100_000


@functools.cache
def folder(kind):
    """Its "source" or its "tools"."""
    command = [ROOT / "scripts/llama-cpp.sh", kind]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return Path(result.stdout.strip())


def convert(jobs):
    """A job is convert_hf_to_gguf.py's arguments. A model without a tokenizer gets none."""
    jobs = json.dumps([list(map(str, job)) for job in jobs])
    command = [sys.executable, __file__, folder("source")]
    result = subprocess.run(command, input=jobs, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


def run(program, *arguments):
    """Returns its output and its log."""
    command = [folder("tools") / program, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout, result.stderr


def convert_here(source, jobs):
    sys.path.insert(0, source)
    import convert_hf_to_gguf as converter
    from conversion import TextModel

    def prepare_metadata(model, vocab_only):
        if not (model.dir_model / "tokenizer_config.json").exists():
            model.set_vocab = model._set_vocab_none
        elif (model.dir_model / "tokenizer.json").stat().st_size < TINY_TOKENIZER_BYTES:
            model.get_vocab_base_pre = lambda _tokenizer: "qwen2"
        as_it_comes(model, vocab_only)

    as_it_comes, TextModel.prepare_metadata = TextModel.prepare_metadata, prepare_metadata
    for job in jobs:
        sys.argv[1:] = job
        converter.main()


if __name__ == "__main__":
    convert_here(sys.argv[1], json.load(sys.stdin))
