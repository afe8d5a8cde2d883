"""A damaged file raises ValueError, unless the damage leaves the model unchanged."""

import io
import pickle
import zipfile

import pytest

from gmm_xp import GaussianMixture, load

from ..support import make_overlapping


def serialize_model(d):
    model = GaussianMixture(2, n_init=1, random_state=0).partial_fit(make_overlapping(60, d))
    model.save(buffer := io.BytesIO())
    return buffer.getvalue()


def count_rejected_files(content, bit_indices):
    expected, rejected_count = pickle.dumps(load(io.BytesIO(content))), 0
    for bit_index in bit_indices:
        damaged = bytearray(content)
        damaged[bit_index // 8] ^= 1 << bit_index % 8
        try:
            model = load(io.BytesIO(damaged))
        except ValueError:
            rejected_count += 1
        else:
            assert pickle.dumps(model) == expected
    return rejected_count


@pytest.mark.parametrize("count", [150, pytest.param(3000, marks=pytest.mark.slow)])
def test_load_with_flipped_bits(count, rng):
    content = serialize_model(2)
    directory_start = content.index(b"PK\x01\x02")
    for start in (0, directory_start):
        bit_indices = rng.integers(8 * start, 8 * len(content), count).tolist()
        assert count_rejected_files(content, bit_indices) > count / 4


def test_load_with_flipped_bits_in_large_array_header():
    content = serialize_model(40)
    start = 8 * content.index(b"{'descr': '<f8', 'fortran_order': False, 'shape': (2, 40, 40)")
    assert count_rejected_files(content, range(start, start + 560)) == 560


def test_load_with_truncated_file(rng):
    content = serialize_model(2)
    for length in rng.integers(len(content), size=50):
        with pytest.raises(ValueError, match=r"truncated|nothing left"):
            load(io.BytesIO(content[:length]))


def test_load_with_malformed_header_and_valid_checksum():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("gmm_xp.npy", b"\x93NUMPY\x01\x00\x0a\x00{'descr':(")
    with pytest.raises(ValueError, match="damaged"):
        load(io.BytesIO(buffer.getvalue()))
