"""One class for each image."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.errors import UsageError
from fedssl.heads.balancing import Balance, corrected
from fedssl.heads.bases import bases_for
from fedssl.heads.class_losses import NEVER, best_of, losses_by_scale
from fedssl.heads.examples import Examples
from fedssl.heads.fitted import Fitted, Head, Moments
from fedssl.heads.leaving_out import shares_of_group
from fedssl.heads.logistic import GROUPS_A_FEATURE, gradient_of, logistic_if_better
from fedssl.heads.queries import BadQuery, query
from fedssl.heads.ridge import PENALTIES, RIDGE_ARGUMENTS, Ridge, left_out_outputs
from fedssl.heads.self_training import (
    SELF_TRAINING_ARGUMENTS,
    guesses_at,
    left_out_discriminant,
    rounds_of_guessing,
    self_train,
    with_unlabelled,
)
from fedssl.heads.settings import Settings
from fedssl.heads.spectral import view_moments_of
from fedssl.heads.sums import Ask, Sums
from fedssl.heads.tallies import ODDS, auroc, by_truth, class_odds, edge_below, finite_mean
from fedssl.heads.task import Task
from fedssl.runtime.intervals import FEWEST_TO_VALIDATE
from fedssl.site.messages import nest
from fedssl.storage.scores import Scores

_CONFIDENCE_BINS = 10
_FEWEST_TO_MAP = 100  # unlabelled images
# Few labels often prefer a part of the features by luck, so its loss counts this many times.
_HANDICAP_OF_A_PART = 1.1
# For where too few groups can be left out to choose by: a place among the penalties, and a scale.
_USUAL_PENALTY, _USUAL_LOGIT_SCALE = 2, 8.0


class Classes(Task):
    """Ridge regression on one-hot labels, unless self-training or a logistic head does better."""

    arguments = (
        RIDGE_ARGUMENTS
        | SELF_TRAINING_ARGUMENTS
        | {"mix": "C", "loss_weights": "C", "scales": "C", "offsets": "PC", "logit_scale": ""}
    )
    ungated_arguments = {"class_weights": "C"}  # noqa: RUF012

    def check(self) -> None:
        if self.outputs.targets:
            raise UsageError(
                "--task classes needs one class for each image: drop it, or give --data.targets "
                "one column as NAME:classes"
            )

    # At the server.

    def fit(self, ask: Ask) -> Fitted | None:
        settings, sizes, counts = self.settings, ask("sizes", {}), ask("counts", {})
        balance = Balance(counts["masses"], counts["groups"], settings)
        if balance.is_known.sum() < settings.min_classes:
            return None
        sums = ask("moments", balance.of_fit)
        if balance.loss_mass and sizes["train/groups"] < GROUPS_A_FEATURE * len(sums["total"]):
            fitted = self._from_few_labels(sums, balance, ask)
        else:
            fitted = _best_ridge(ridge := Ridge(sums, balance.of_fit), balance, ask)
            if balance.loss_mass and settings.steps and sizes["val/groups"] >= FEWEST_TO_VALIDATE:
                fitted = logistic_if_better(fitted, ridge, balance, ask, settings.steps)
        fitted.head = Head(fitted.head.weight, fitted.head.bias + NEVER * ~balance.is_known)
        fitted.extras["shift"] = balance.shift
        if settings.sensitivity:
            odds = ask("left_out_odds", fitted.left_out_args)["odds"]
            fitted.extras["lean"] = lean_for(odds, counts["masses"], settings)
        given = fitted.left_out_args | {"lean": fitted.threshold_offset, "shift": balance.shift}
        fitted.tallies = nest("cv", ask("left_out_tallies", given))
        return fitted

    def _from_few_labels(self, sums: Sums, balance: Balance, ask: Ask) -> Fitted:
        """Returns the head on the basis that the labels prefer, self-trained if that helps."""
        settings, sizes = self.settings, ask("sizes", {})
        rounds, evens = rounds_of_guessing(settings, sizes, len(balance.mix))
        maps = settings.spectral and bool(sizes["unlabelled/images"] >= _FEWEST_TO_MAP)
        moments = Moments(sums["mass"], sums["total"], sums["gram"], balance.of_fit)
        moments = with_unlabelled(moments, ask) if rounds or maps else moments
        view_grams = ask("view_moments", {})["view_grams"] / moments.mass if maps else None
        tried = []
        for basis in bases_for(moments, view_grams, settings.blocks):
            fitted = _best_ridge(ridge := Ridge(sums, balance.of_fit, basis.matrix), balance, ask)
            fitted.moments, fitted.facts = moments, basis.facts
            tried.append((fitted, ridge))
        fitted, ridge = min(tried, key=lambda pair: pair[0].loss * _handicap(pair[0].facts))
        frozen_loss = min(own.loss for own, _ in tried if not own.facts["spectral"])
        fitted.facts |= {"frozen_loss": frozen_loss, "self_trained": 0.0, "evened": 0.0}
        if rounds:
            fitted = self_train(fitted, ridge, balance, ask, rounds, evens)
        fitted.facts = fitted.facts if tried[1:] else {}
        return fitted

    def scores(self, sums: Sums, fitted: Fitted) -> Scores:
        confusion = sums["confusion"].round()
        right, images = confusion.diagonal(), confusion.sum(1)
        columns = {
            "images": images.tolist(),
            "recall": (right / images).tolist(),
            "precision": (right / confusion.sum(0)).tolist(),
            "auroc": list(map(auroc, sums["odds"].round())),
        }
        if fitted.threshold_offset.any():
            advantage = fitted.threshold_offset - fitted.decision_tensors["shift"]
            columns["threshold"] = (advantage.flip(0) - advantage).sigmoid().tolist()
        overall = {
            "accuracy": float(right.sum() / images.sum()),
            "balanced_accuracy": finite_mean(columns["recall"]),
            "auroc": finite_mean(columns["auroc"]),
            "calibration_error": float(sums["gaps"].abs().sum() / images.sum()),
        }
        if self.outputs.are_grades:
            grades = confusion.new_tensor(list(map(int, self.outputs.classes)))
            errors = (grades - grades[:, None]).abs()
            overall["mean_error"] = float((confusion * errors).sum() / images.sum())
        return Scores(self.outputs.names, columns, overall, confusion.long().tolist())

    # At a site.

    def regressed(self, examples: Examples, given: Sums) -> Examples:
        if "class_weights" not in given:
            return examples
        rarities = examples.truths @ given["class_weights"]
        return examples._replace(weights=examples.weights * rarities)

    def tally(self, outputs: Tensor, truths: Tensor, given: Sums) -> Sums:
        labels, classes = truths.argmax(dim=1), truths.shape[1]
        guesses = (outputs + given["lean"]).argmax(dim=1)
        confidence = (outputs + given["shift"]).softmax(dim=1).gather(1, guesses[:, None])[:, 0]
        bins = (confidence * _CONFIDENCE_BINS).long().clamp(0, _CONFIDENCE_BINS - 1)
        pairs = (labels * classes + guesses).bincount(minlength=classes**2)
        gaps = (guesses == labels).double() - confidence
        return {
            "confusion": pairs.view(classes, classes).double(),
            "gaps": outputs.new_zeros(_CONFIDENCE_BINS).index_add(0, bins, gaps),
            "odds": by_truth(class_odds(outputs), truths),
        }

    def left_out_logits(self, examples: Examples, held_out: Sums) -> Tensor:
        """Returns the fitted head's logits for each label, as if its group had been left out."""
        if "gains" not in held_out:  # with that many groups, one more or less makes no difference
            logits = F.linear(examples.features, held_out["weight"], held_out["bias"])
        else:
            (outputs,) = self._left_out_heads(examples, held_out)
            logits = outputs * held_out["logit_scale"]
        return logits + NEVER * (held_out["mix"] == 0)

    @query()
    def counts(self, examples: Examples, given: Sums) -> Sums:
        groups = shares_of_group(examples.truths, examples.groups).sum(0)
        return {"masses": examples.weights @ examples.truths, "groups": groups}

    @query()
    def own_outputs(self, examples: Examples, given: Sums) -> Sums:
        """Returns, for each penalty and class, the sum of its images' left-out outputs for it.

        The images are picked by their jittered targets. By their true labels, a class's only image
        would give an exact equation for its features at each penalty.
        """
        outputs = left_out_outputs(examples, given)
        each = (examples.weights @ (z * examples.targets) for z in outputs)
        return {"own": torch.stack(list(each))}

    @query()
    def left_out(self, examples: Examples, given: Sums) -> Sums:
        """Returns the left-out loss for each head that is tried, at each scale of its logits."""
        heads = self._left_out_heads(examples, given)
        return {"losses": torch.stack([losses_by_scale(z, examples, given) for z in heads])}

    @query()
    def left_out_odds(self, examples: Examples, given: Sums) -> Sums:
        """Returns histograms of the log-odds, in which a group counts once for each class."""
        odds, truths = class_odds(self.left_out_logits(examples, given)), examples.truths
        return {"odds": by_truth(odds, truths, shares_of_group(truths, examples.groups))}

    @query()
    def left_out_tallies(self, examples: Examples, given: Sums) -> Sums:
        return self.tallied(self.left_out_logits(examples, given), examples, given)

    @query()
    def gradient(self, examples: Examples, given: Sums) -> Sums:
        return gradient_of(self.regressed(examples, given), given)

    @query("val")
    def validation(self, examples: Examples, given: Sums) -> Sums:
        logits = F.linear(examples.features, given["weight"], given["bias"])
        guesses = F.one_hot((logits + NEVER * (given["mix"] == 0)).argmax(dim=1), logits.shape[1])
        right = examples.weights @ (guesses * examples.truths) @ given["loss_weights"]
        return {"losses": losses_by_scale(logits, examples, given), "right": right}

    @query("unlabelled")
    def unlabelled_moments(self, examples: Examples, given: Sums) -> Sums:
        weighted = examples.features * examples.weights[:, None]
        gram = examples.features.T @ weighted
        return {"mass": examples.weights.sum(), "total": weighted.sum(0), "gram": gram}

    @query("unlabelled")
    def view_moments(self, examples: Examples, given: Sums) -> Sums:
        if not self.settings.spectral:
            raise BadQuery("the run's terms have no spectral map")
        return view_moments_of(examples)

    @query("unlabelled")
    def guesses(self, examples: Examples, given: Sums) -> Sums:
        return guesses_at(examples, given)

    def _left_out_heads(self, examples: Examples, given: Sums) -> Iterator[Tensor]:
        """Yields the outputs at each penalty, or at each share of a discriminant."""
        examples = self.regressed(examples, given)
        for outputs, offsets in zip(
            left_out_outputs(examples, given), given["offsets"], strict=True
        ):
            ridge = outputs * given["scales"] + offsets
            if "shares" in given:
                guessed = left_out_discriminant(examples, given)
                yield from (ridge.lerp(guessed, share) for share in given["shares"])
            else:
                yield ridge


def lean_for(odds: Tensor, labels: Tensor, settings: Settings, edges: Tensor = ODDS) -> Tensor:
    """Returns what the logit of the positive one of two classes needs to be found often enough."""
    assert settings.sensitivity
    rarer = int(labels[1] <= labels[0] + 1e-6)
    positive = rarer if settings.positive is None else settings.positive
    lean = torch.zeros(2, dtype=torch.float64)
    lean[positive] = -edge_below(odds[positive, 1], edges, settings.sensitivity)
    return lean


def _handicap(facts: dict[str, float]) -> float:
    return _HANDICAP_OF_A_PART if facts["block"] else 1.0


def _best_ridge(ridge: Ridge, balance: Balance, ask: Ask) -> Fitted:
    """Returns the head at the penalty and scale with the least left-out loss."""
    correction = balance.corrections(ridge, PENALTIES, ask)
    loss, scale, best = torch.nan, _USUAL_LOGIT_SCALE, _USUAL_PENALTY
    if balance.loss_mass:
        given = ridge.for_sites(*PENALTIES) | correction | balance.of_loss
        loss, scale, best = best_of(ask("left_out", given)["losses"])
        loss /= balance.loss_mass
    penalty, correction["offsets"] = PENALTIES[best], correction["offsets"][[best]]
    held_out = ridge.for_sites(penalty) | correction | balance.of_loss
    held_out["logit_scale"] = torch.tensor(scale)
    head = corrected(ridge.at(penalty), correction).times(scale)
    return Fitted(head, loss, held_out, moments=ridge.moments)
