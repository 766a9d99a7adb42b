import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load, save

from fedssl.runtime.checksums import UNSEALED, is_intact, seal

VALUES = {"w": np.arange(64, dtype=np.float32)}


@given(st.integers(1, 256), st.integers(0, 7))
def test_a_sealed_file_opens_as_usual_and_any_flipped_bit_of_its_values_shows(place, bit):
    seal(content := bytearray(save(VALUES, UNSEALED | {"other": "kept"})))
    assert is_intact(content)
    assert (load(bytes(content))["w"] == VALUES["w"]).all()
    content[-place] ^= 1 << bit
    assert not is_intact(content)


def test_a_file_from_before_checksums_counts_as_intact():
    assert is_intact(save(VALUES))


@pytest.mark.slow
def test_a_client_state_with_a_hole_is_refused_on_resume(train, refused):
    run = train("--method=BYOL", "--stop_after=1")
    path = min((run / "clients").glob("*.safetensors"))
    with path.open("rb+") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(4096))
    assert f"{path.name} is missing or damaged" in refused("--resume=run")
