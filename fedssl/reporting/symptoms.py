"""Spots the signs of failed training in a run's metrics, and names a flag to try for each.

The warnings are printed at the end of a run, and shown in its report.
"""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

# The rows of `metrics.csv`, one for each round. A row lacks the metrics that its round did not log.
Rows = Sequence[Mapping[str, float]]

# One round's accuracy of user verification is that of a few batches, so this many are averaged.
_LAST_ROUNDS = 10


def has_trained(rows: Rows) -> bool:
    """Returns whether the run has trained its encoder, or has yet to take its first round.

    It is False if no client trained in any round, as with a frozen encoder. It is also False for a
    run of `fedssl refit`, which logs only the scores of its classifier.
    """

    def trained_in(row: Mapping[str, float]) -> bool:
        is_refit = all(
            name == "round" or name.startswith(("classifier/", "sites/")) for name in row
        )
        return not is_refit and row.get("train/clients") != 0

    rounds = [row for row in rows if row["round"]]
    return not rounds or any(map(trained_in, rounds))


def symptoms(rows: Rows) -> list[str]:
    """Returns a warning for each sign of failure. Without training, only collapse is checked."""
    checks = [_collapse]
    if has_trained(rows):
        checks += [_verification_at_chance, _stale_target, _skipped_steps, lost_accuracy]
    return [f"Warning: {text}." for check in checks for text in check(rows)]


def describe_collapse(is_training: bool) -> str:
    """Returns the clause that warns of features with a very low rank, and gives the remedy."""
    if not is_training:
        return (
            "the frozen encoder's features use very few dimensions on these images; try another "
            "--encoder or a larger --data.image_size"
        )
    return (
        "the representation has collapsed to very few dimensions. If it does not recover, try a "
        "lower --lr or --server.lr, a --server.warmup, or a lower --method.temperature"
    )


def lost_accuracy(rows: Rows) -> Iterator[str]:
    """Yields a warning if the probe ended below its accuracy at round 0.

    The validation accuracy is checked first, unless the classifier had to be cross-validated for
    lack of validation labels. A fall that stays within round 0's 95% interval does not count.
    """
    has_small_val = any("classifier/cv_loss" in row for row in rows)
    metrics = ["probe/accuracy"] if has_small_val else ["probe/val_accuracy", "probe/accuracy"]
    for metric in metrics:
        measured = [row for row in rows if metric in row]
        if not measured or measured[0]["round"] != 0:
            continue
        first, last = measured[0][metric], measured[-1][metric]
        if last < measured[0].get(f"{metric}_low", first):
            yield (
                f"{metric} ended at {last:.1%}, under round 0's {first:.1%}; try a lower --lr or "
                "--server.lr, or more --rounds"
            )
            return


def _collapse(rows: Rows) -> Iterator[str]:
    latest = _latest_with(rows, "rank/collapsed")
    if latest and latest["rank/collapsed"]:
        yield describe_collapse(has_trained(rows))


def _verification_at_chance(rows: Rows) -> Iterator[str]:
    """Yields a warning if user verification can hardly tell which client a view came from."""
    measured = [row for row in rows if "verification/chance" in row and row["round"]]
    if not measured:
        return
    recent = [row for row in measured if row["round"] > measured[-1]["round"] - _LAST_ROUNDS]
    accuracy = fmean(row["verification/accuracy"] for row in recent)
    chance = fmean(row["verification/chance"] for row in recent)
    # Among clients with several classes each, an image tells of its client without naming it.
    is_informative = fmean(row.get("verification/information", 0) for row in recent) > 0
    if accuracy <= chance + min(chance, 1 - chance) / 4 and not is_informative:
        has_learned_vectors = "mi/client" in measured[-1]
        remedy = (
            "try --method.user_vectors moments"
            if has_learned_vectors
            else "the clients may be alike, or too few meet: raise --clients_per_round, or set "
            "--method.user_verification 0"
        )
        yield f"user verification is near chance ({accuracy:.1%} against {chance:.1%}); {remedy}"


def _stale_target(rows: Rows) -> Iterator[str]:
    """Yields a warning if a target network is still mostly its first, random copy."""
    latest = _latest_with(rows, "target/first_share")
    if latest and latest["round"] and latest["target/first_share"] > 0.5:
        yield (
            f"the target network has barely moved, as {latest['target/first_share']:.0%} of its "
            "first weights remain; try --method.target_state reset or a lower "
            "--method.target_momentum"
        )


def _skipped_steps(rows: Rows) -> Iterator[str]:
    """Yields a warning if fp16 skipped over a tenth of the steps."""
    shares = [row["train/skipped_share"] for row in rows if "train/skipped_share" in row]
    if shares and fmean(shares) > 0.1:
        yield f"{fmean(shares):.0%} of the steps overflowed; try --precision bf16 or 32"


def _latest_with(rows: Rows, metric: str) -> Mapping[str, float] | None:
    return next((row for row in reversed(rows) if metric in row), None)
