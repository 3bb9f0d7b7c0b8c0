"""GGUF's tensor types, against the gguf package."""

import subprocess

import gguf
import numpy as np
import pytest
from checkpoints import assert_refused
from gguf import GGMLQuantizationType as Type
from gguf_files import BLOCKS, FLOATS, Model, Tensor
from paths import DRIVERS

SUPPORTED = [kind.name for kind in FLOATS + BLOCKS]


def write_blocks(path, kind, n_rows, n_columns):
    """Returns the random bytes of the file's one matrix."""
    n_weights, n_bytes = gguf.GGML_QUANT_SIZES[kind]
    shape = (n_rows, n_columns // n_weights * n_bytes)
    blocks = np.random.default_rng(kind.value).integers(256, size=shape, dtype=np.uint8)
    Model({}, {"matrix": Tensor(blocks, kind)}).write(path)
    return blocks


@pytest.mark.parametrize("name", SUPPORTED)
def test_random_blocks_give_the_same_values(tmp_path, name):
    """Every bit is random, so scales are also negative, subnormal and huge."""
    blocks = write_blocks(tmp_path / "a.gguf", Type[name], 401, 768)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(blocks, Type[name])
    output = subprocess.check_output([DRIVERS / "gguf_floats", tmp_path / "a.gguf"])
    assert np.isfinite(expected).mean() > 0.9
    np.testing.assert_array_equal(np.frombuffer(output, np.float32), expected.ravel())


@pytest.mark.parametrize("name", [kind.name for kind in Type if kind.name not in SUPPORTED])
def test_another_type_is_refused_by_name(tmp_path, name):
    write_blocks(tmp_path / "a.gguf", Type[name], 2, 256)
    command = [DRIVERS / "gguf_floats", tmp_path / "a.gguf"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert_refused(result, f"tensor matrix: its type is {name},", ", ".join(SUPPORTED[:3]))
