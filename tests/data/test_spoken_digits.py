"""The example on sound, with tones in place of speech."""

from pathlib import Path

import numpy as np
import pytest
import scipy.io.wavfile
from helpers import rows, run_example


@pytest.mark.slow
def test_the_example_learns_across_speakers_and_scores_on_new_ones(capsys, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    Path("recordings").mkdir()
    rng, seconds = np.random.default_rng(0), np.arange(2400) / 8000
    for speaker, digit, take in np.ndindex(4, 10, 2):
        hertz = 300 * 1.28**digit * (1 + 0.01 * speaker)
        sound = np.sin(2 * np.pi * hertz * seconds) + rng.normal(0, 0.02, len(seconds))
        file = f"recordings/{digit}_voice{speaker}_{take}.wav"
        scipy.io.wavfile.write(file, 8000, (9000 * sound).astype(np.int16))
    run_example("spoken_digits", recordings="recordings", rounds=2, seeds=1)

    lines = capsys.readouterr().out.splitlines()
    assert any("40 training, 0 validation and 40 test arrays of 32 x 48" in line for line in lines)
    accuracies = {line[:20].strip(): float(line.split()[-1].strip("%")) for line in lines[-4:]}
    assert list(accuracies) == ["spectrogram", "MFCCs", "untrained encoder", "federated SimCLR"]
    assert min(accuracies.values()) > 70  # chance is 10
    trained = [row for row in rows("runs/digits/seed0") if "train/loss" in row]
    assert [row["train/clients"] for row in trained] == [2, 2]
    assert trained[1]["train/loss"] < trained[0]["train/loss"]
