"""Learns from sound, with each speaker as a client: `python examples/spoken_digits.py RECORDINGS`.

RECORDINGS is the folder `recordings` of the Free Spoken Digit Dataset, by Zohar Jackson and its
contributors (CC BY-SA 4.0): https://github.com/Jakobovski/free-spoken-digit-dataset. Its files are
named DIGIT_SPEAKER_TAKE.wav. The last two speakers by name are held out for the test.

Each recording becomes a spectrogram of 32 bands x 48 frames, which fedssl keeps as floats. The
encoder and the transform are this file's own, and training sees no label.
"""

import copy
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.fft
import scipy.io.wavfile
import scipy.signal
import torch
import torch.nn.functional as F
from jsonargparse import auto_cli
from torch import Tensor, nn

import fedssl
from fedssl.evaluation import embed, fit_probe

BANDS, FRAMES, DIGITS = 32, 48, 10
TEST_SPEAKERS = 2
PENALTIES = (1e-3, 1e-2, 1e-1, 1.0)


def make_encoder() -> nn.Module:
    """Returns a CNN along time, from N x bands x frames to the features of each half."""
    layers: list[nn.Module] = []
    for inputs, outputs, stride in [(BANDS, 64, 2), (64, 96, 2), (96, 96, 1)]:
        convolution = nn.Conv1d(inputs, outputs, 5, stride, padding=2)
        layers += [convolution, nn.GroupNorm(4, outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(2), nn.Flatten())


def another_voice(spectrogram: Tensor) -> Tensor:
    """Returns a view: the same word at another pace and pitch, in another room."""
    start, end = np.random.uniform(-0.1, 0.3), np.random.uniform(0.7, 1.1)
    times = np.interp(np.linspace(0, 1, FRAMES), [0, np.random.uniform(0.3, 0.7), 1], [0, 0.5, 1])
    frames = np.rint((start + times * (end - start)) * (FRAMES - 1)).clip(0, FRAMES - 1)
    bands = np.rint(np.arange(BANDS) * np.random.uniform(0.8, 1.2)).clip(0, BANDS - 1)
    view = spectrogram.numpy()[bands.astype(int)][:, frames.astype(int)]
    gains = np.interp(np.arange(BANDS), np.linspace(0, BANDS - 1, 5), np.random.normal(0, 1, 5))
    view = view * np.random.uniform(0.7, 1.3) + gains[:, None]
    view = np.maximum(view, np.random.uniform(-2.5, 0))  # louder background noise
    return torch.from_numpy(view + np.random.normal(0, 0.05, view.shape))


def log_mel_spectrogram(file: Path) -> Tensor:
    """Returns bands x frames for the stretch in which the word is spoken, about -2 to 2."""
    rate, samples = scipy.io.wavfile.read(file)
    window = rate // 40
    hertz, _, power = scipy.signal.spectrogram(
        samples.astype(float), rate, "hann", window, window - rate // 100, nfft=2 * window
    )
    mels = np.log1p(hertz / 700)
    edges = np.linspace(mels[3], mels[-1], BANDS + 2)
    filters = [np.interp(mels, edges[band : band + 3], [0, 1, 0]) for band in range(BANDS)]
    energies = np.stack(filters) @ power
    loudness = energies.sum(axis=0)
    spoken = np.flatnonzero(loudness > 1e-3 * loudness.max())
    energies = energies[:, spoken[0] : spoken[-1] + 1]
    logs = torch.from_numpy(np.log10(energies / energies.max() + 1e-6)).float()
    return F.interpolate(logs[None] - logs.mean(), FRAMES, mode="linear")[0] / 1.2


def cepstra(spectrograms: Tensor) -> Tensor:
    """Returns the classic features of speech: the means of 13 MFCCs in eight stretches."""
    coefficients = torch.from_numpy(scipy.fft.dct(spectrograms.numpy(), axis=1, norm="ortho"))
    return F.adaptive_avg_pool1d(coefficients[:, :13], 8).flatten(1)


def read_recordings(folder: str) -> fedssl.ImageData:
    files = sorted(Path(folder).glob("*_*_*.wav"))
    speakers = sorted({file.name.split("_")[1] for file in files})
    if len(speakers) < TEST_SPEAKERS + 2:
        raise SystemExit(f"{folder} must hold DIGIT_SPEAKER_TAKE.wav of four speakers or more")
    splits: dict[str, list[tuple[Tensor, int, str]]] = {"train": [], "test": []}
    for file in files:
        digit, speaker, _ = file.name.split("_")
        split = "test" if speaker in speakers[-TEST_SPEAKERS:] else "train"
        splits[split].append((log_mel_spectrogram(file), int(digit), speaker))
    return fedssl.ImageData(splits, sites=True, val_fraction=0)


class Accuracies(NamedTuple):
    """Of a linear probe, on speakers whose labels it was not fitted on."""

    validation: float
    test: float


def probe(data: fedssl.ImageData, train: Tensor, test: Tensor) -> Accuracies:
    """Scores these features. The penalty is chosen by leaving out each training speaker in turn."""
    labels, speakers = data.train.labels, torch.as_tensor(data.train.sites)

    def accuracy(penalty: float, fitted: Tensor, features: Tensor, truth: Tensor) -> float:
        classifier = fit_probe(train[fitted], labels[fitted], DIGITS, penalty)
        return float((classifier(features).argmax(dim=1) == truth).float().mean())

    def validated(penalty: float) -> float:
        folds = [speakers == speaker for speaker in speakers.unique()]
        return float(np.mean([accuracy(penalty, ~own, train[own], labels[own]) for own in folds]))

    validation, penalty = max((validated(penalty), penalty) for penalty in PENALTIES)
    return Accuracies(validation, accuracy(penalty, speakers >= 0, test, data.test.labels))


def train(data: fedssl.ImageData, rounds: int, seed: int, out: str) -> dict[str, nn.Module]:
    """Returns the encoder before and after its training across the speakers."""
    method = fedssl.SimCLR(
        encoder=make_encoder,
        temperature=0.5,
        hidden_dim=128,
        projection_dim=32,
        optimizer="adam",
        lr=7e-4,
    )
    federation = fedssl.Federation(
        method,
        data,
        views=another_voice,
        partition=fedssl.Natural(),
        server=fedssl.FedAvg(),
        batch_size=64,
        precision="32",
        seed=seed,
    )
    untrained = copy.deepcopy(method.encoder)
    fedssl.Run(federation, rounds=rounds, out=f"{out}/seed{seed}").fit()
    return {"untrained encoder": untrained, "federated SimCLR": method.encoder}


def main(recordings: str, rounds: int = 20, seeds: int = 3, out: str = "runs/digits") -> None:
    """Train, and print the probe's accuracy beside that of the controls.

    Args:
        recordings: The folder of .wav files.
        rounds: In each, every speaker trains for one epoch.
        seeds: How many runs to make.
        out: The folder for the runs.
    """
    data = read_recordings(recordings)
    splits = data.train.pixels[:], data.test.pixels[:]
    results = {
        "spectrogram": [probe(data, *(split.flatten(1) for split in splits))],
        "MFCCs": [probe(data, *map(cepstra, splits))],
    }
    for seed in range(seeds):
        for name, encoder in train(data, rounds, seed, out).items():
            features = (embed(encoder, split).cpu() for split in splits)
            results.setdefault(name, []).append(probe(data, *features))
    print(f"\n{'Linear probe on':20}{'validation':>12}{'test':>8}  (test, each seed)")
    for name, runs in results.items():
        validation, test = np.mean(runs, axis=0)
        each = " ".join(f"{run.test:.1%}" for run in runs) if runs[1:] else ""
        print(f"{name:20}{validation:12.1%}{test:8.1%}  {each}")


if __name__ == "__main__":
    auto_cli(main)
