"""Writes the sentences that open a run's report: what was run, its score, privacy and warnings."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fedssl.reporting.symptoms import has_trained, lost_accuracy, symptoms
from fedssl.runtime.intervals import wilson_interval
from fedssl.runtime.text import listed
from fedssl.storage import RunRecord
from fedssl.storage.scores import Scores

# A balanced accuracy this far from the accuracy is given beside it.
_NOTABLE_IMBALANCE = 0.02
# A score on fewer independent images or groups than this gets a warning.
_FEW_SCORED = 30
# A round that logged any of these was evaluated.
_EVALUATION_PREFIXES = ("probe/", "classifier/", "rank/")


class MainScore(NamedTuple):
    """The sentence with a run's main score, and a further one that qualifies it."""

    sentence: str
    detail: str = ""


def describe_run(run: RunRecord) -> str:
    """Returns a sentence or two on the method, the encoder, the data and the clients."""
    encoder, data = _describe_encoder(run), _describe_data(run)
    if not has_trained(run.rows):
        return f"A head was fitted on {data}. It reads {encoder}, which stayed frozen."
    rounds = f"{run.summary['round']} of {run.config['rounds']} rounds"
    return f"{run.config.get('method', 'Training')} with {encoder} on {data}, for {rounds}."


def main_score(run: RunRecord, scores: Scores | None) -> MainScore | None:
    """Returns the shipped classifier's main score, or without one the probe's, if there is any."""
    if scores and (score := _classifier_score(scores)):
        return score
    summary = run.summary
    for metric, split in {"probe/accuracy": "test", "probe/val_accuracy": "validation"}.items():
        if summary.get(metric) is not None:
            sentence = f"A linear probe's accuracy on the {split} images is {summary[metric]:.1%}."
            rounds, values = run.curve(metric)
            has_start = len(rounds) > 1 and rounds[0] == 0 and has_trained(run.rows)
            return MainScore(sentence, f"At round 0 it was {values[0]:.1%}." if has_start else "")
    return None


def describe_privacy(run: RunRecord) -> list[str]:
    """Returns a sentence on each budget of differential privacy that the run has spent."""
    config, sentences = run.config, []
    if (epsilon := run.summary.get("privacy/epsilon")) is not None:
        sentences.append(
            f"Training spent epsilon {epsilon:.3g} at delta {config['privacy.delta']:g}, for each "
            "client."
        )
        if config.get("privacy.seed") is not None:
            sentences.append(
                "Its noise came from --privacy.seed, so anyone with that can remove it."
            )
    if config.get("classifier.epsilon") and run.folder.classifier.exists():
        sentences.append(
            f"The head spent epsilon {config['classifier.epsilon']:g} at delta "
            f"{config['classifier.delta']:g}, for each image or group."
        )
    if sentences and _last_evaluation(run) is not None:
        sentences.append("The scores on this page have no noise, and no epsilon covers them.")
    return sentences


def warnings(run: RunRecord, scores: Scores | None) -> list[str]:
    """Returns the warnings for a run: signs of failed training, then caveats about its scores."""
    texts = list(_about_training(run)) if has_trained(run.rows) else []
    if waiting := run.summary.get("classifier/waiting_labels"):
        texts.append(
            f"{waiting:.0f} new or changed labels are waiting at the sites' gates, and the "
            "classifier was fitted without them"
        )
    if waiting := run.summary.get("classifier/waiting_held_out"):
        texts.append(f"{waiting:.0f} held-out labels are waiting at the gates, and are in no score")
    if scores and 0 < (size := scores.overall.get("groups") or 0) < _FEW_SCORED:
        texts.append(
            f"the scores rest on about {size:.0f} independent images or groups, so they are rough"
        )
    return symptoms(run.rows) + [f"Warning: {text}." for text in texts]


def scored_images(scores: Scores) -> str:
    """Returns what was scored, such as "the test images" or "the test groups"."""
    if "groups" in scores.columns:
        return scores.of.replace("images", "groups").replace(" with its group", "")
    return scores.of


def _describe_data(run: RunRecord) -> str:
    config, source = run.config, run.config.get("data.source") or "a data set"
    if config.get("centralized"):
        return f"the pooled images of {source}"
    if config.get("partition") == "Natural":
        # A deployment's server has seen no image, and its source is no folder of its own.
        return f"the sites of {source}" if run.folder.report_data.exists() else "the sites' images"
    if (clients := config.get("partition.clients") or 1) == 1:
        return str(source)
    return f"{source}, dealt out to {clients} simulated clients ({config['partition']})"


def _describe_encoder(run: RunRecord) -> str:
    """Returns the encoder's name. One that came from a file is named by its run, not its path."""
    if not (encoder := run.config.get("encoder")):
        return "its own encoder"
    path = Path(str(encoder))
    if not path.is_absolute():
        return str(encoder)
    if path.name == run.folder.start.name:  # a refit has copied it into its own folder
        return "an earlier run's encoder"
    is_in_run_folder = path.name in ("best", "encoder.safetensors")
    name = "/".join(path.parts[-2:]) if is_in_run_folder else path.name
    return f"the encoder from “{name}”"


def _classifier_score(scores: Scores) -> MainScore | None:
    """Returns the main score for the task, which is recognised by the names in `scores`."""
    overall = {k: v for k, v in scores.overall.items() if v is not None and math.isfinite(v)}
    scored = scored_images(scores)
    on = f"on {scored}," if "," in scored else f"on {scored}"
    unit = "groups" if "groups" in scores.columns else "images"
    count = f"{overall['images']:,.0f} {unit}" if "images" in overall else f"the {unit}"

    if "iou" in overall:
        sentence = f"The masks have a mean IoU of {overall['iou']:.1%} {on.removesuffix(',')}."
        detail = (
            f"The mean Dice is {overall['dice']:.1%}, on {count}. Both leave out any background."
        )
        return MainScore(sentence, detail)
    if "accuracy" in overall:
        accuracy, details = overall["accuracy"], []
        if size := overall.get("groups"):
            low, high = wilson_interval(accuracy, size)
            details.append(f"Its 95% interval is {low:.1%} to {high:.1%}, from {count}.")
        if (
            abs((balanced := overall.get("balanced_accuracy", accuracy)) - accuracy)
            > _NOTABLE_IMBALANCE
        ):
            details.append(f"With every class counted equally, it is {balanced:.1%}.")
        return MainScore(f"The classifier's accuracy {on} is {accuracy:.1%}.", " ".join(details))
    if "called_defect" in scores.columns:
        return _defect_score(overall, on, count)

    errors = [
        f"{error:.4g} for {name}"
        for name, error in zip(scores.names, scores.columns.get("mean_error", ()), strict=False)
        if math.isfinite(error)
    ]
    if "auroc" in overall:
        findings = sum(map(math.isfinite, scores.columns.get("auroc", ())))
        detail = (
            f"That is the mean of {findings} findings, on {count}."
            if findings > 1
            else f"That is on {count}."
        )
        if errors:
            detail += f" The mean absolute error is {listed(errors)}."
        return MainScore(f"The classifier's AUROC {on} is {overall['auroc']:.3f}.", detail)
    if errors:  # they may be in different units, so they have no mean
        return MainScore(
            f"The mean absolute error {on} is {listed(errors)}.", f"That is on {count}."
        )
    # A task of the user's own has its main score first.
    for name in overall:
        if name not in ("images", "groups"):
            return MainScore(f"The classifier's {name} {on} is {overall[name]:.4g}.")
    return None


def _defect_score(overall: dict[str, float], on: str, count: str) -> MainScore | None:
    """Returns a defect detector's AUROC, recall and false alarm rate, as far as they are known.

    `on` and `count` are phrases such as "on the test images" and "120 images".
    """
    rates = []
    if "recall" in overall:
        rates.append(f"finds {overall['recall']:.1%} of the defects")
    if "false_alarm_rate" in overall:
        rates.append(
            f"raises a false alarm on {overall['false_alarm_rate']:.1%} of the good images"
        )
    if "auroc" in overall:
        sentence = f"The detector's AUROC {on} is {overall['auroc']:.3f}."
        return MainScore(sentence, f"Among {count}, it {' and '.join(rates)}.")
    return MainScore(f"The detector {rates[0]}.", f"That is on {count}.") if rates else None


def _about_training(run: RunRecord) -> Iterator[str]:
    """Yields warnings if the probe has not improved, or if the last round was not evaluated."""
    _, accuracies = run.curve("probe/accuracy")
    _, upper_ends = run.curve("probe/accuracy_high")
    has_fallen = any(lost_accuracy(run.rows))  # that has a warning of its own
    if len(upper_ends) > 1 and accuracies[-1] <= upper_ends[0] and not has_fallen:
        yield "the probe has not risen beyond its interval at round 0"
    evaluated = _last_evaluation(run)
    if evaluated is not None and evaluated < run.summary["round"]:
        yield f"the last evaluation was at round {evaluated:.0f}"


def _last_evaluation(run: RunRecord) -> float | None:
    """Returns the last round at which the encoder or its classifier was scored, if any was."""
    evaluated = (r["round"] for r in run.rows if any(n.startswith(_EVALUATION_PREFIXES) for n in r))
    return max(evaluated, default=None)
