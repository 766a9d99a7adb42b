"""Tests that a method or algorithm resumes exactly, and learns the same on one or two processes."""

import functools
import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch

from fedssl.storage import RunFolder
from fedssl.testing.fixed_tensors import ReplacedTensors
from fedssl.testing.tiny_runs import final_state, on_two_ranks, train, write_recipe

_MODES = ("clients", "batch")
_COUNTED = ("train/images", "comm/bytes_up", "comm/bytes_down")


def contract_test(cases: Mapping[str, Sequence[str]]) -> Callable[..., None]:
    """Returns a parametrised pytest test, which checks each case against the contract.

    Each case must resume bit for bit, agree to rounding with two CPU ranks in both `--parallel`
    modes, and keep the tensors that its loss reads at one address, as CUDA graphs need.

    Args:
        cases: Flags for `train.py`, by a name for the case. They are added to a tiny config of
            four rounds.

    Example:
        >>> test_mine = contract_test({"mine": ["--method=my_module.Mine"]})
    """
    import pytest  # `fedssl check` uses this package without it

    name = f"contract-{secrets.token_hex(4)}"

    def flags(root: Path, case: str, run: str) -> list[str]:
        return [write_recipe(root), *cases[case], f"--out={root / case / run}"]

    @functools.cache
    def uninterrupted(root: Path, case: str) -> Path:
        train(flags(root, case, "alone"), measures=None)  # which must change nothing
        return root / case / "alone"

    @functools.cache
    def launch(root: Path) -> str:
        """One launch serves all cases, as starting processes takes far longer than these runs."""
        runs = [
            [*flags(root, case, mode), f"--parallel={mode}"] for case in cases for mode in _MODES
        ]
        return on_two_ranks(runs, root)

    @pytest.mark.parametrize("promise", ["resume", "graphs", *_MODES])
    @pytest.mark.parametrize("case", cases)
    def test(case: str, promise: str, tmp_path_factory: pytest.TempPathFactory) -> None:
        root = tmp_path_factory.getbasetemp() / name
        root.mkdir(exist_ok=True)
        if promise == "graphs":
            train(flags(root, case, promise), [replaced := ReplacedTensors()])
            assert not replaced.names, (
                f"the loss reads {sorted(replaced.names)} from a new tensor each time, which "
                "records a new CUDA graph: register a buffer, and copy_ into it"
            )
            return
        expected, run = uninterrupted(root, case), root / case / promise
        if promise == "resume":
            train([*flags(root, case, promise), "--stop_after=2"])
            train([f"--resume={run}"])
            atol, rtol = 0.0, 0.0
        else:
            errors = launch(root)
            assert len(_counts(run)) == len(_counts(expected)), errors
            atol, rtol = 5e-6, 2e-5
        (weights, state), (right_weights, right_state) = final_state(run), final_state(expected)
        torch.testing.assert_close(weights, right_weights, atol=atol, rtol=rtol)
        # State can magnify the weights' rounding: a control is a change divided by a small rate.
        torch.testing.assert_close(state, right_state, atol=20 * atol, rtol=rtol)
        assert _counts(run) == _counts(expected)

    return test


def _counts(run: Path) -> list[list[float | None]]:
    """Returns each round's number, and its counts of images and bytes."""
    return [
        [row.get(name) for name in ("round", *_COUNTED)] for row in RunFolder(run).metrics.read()
    ]
