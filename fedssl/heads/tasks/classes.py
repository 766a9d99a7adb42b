"""The task of predicting one class for each image.

The server fits the head from sums over each site's images. `ask(name, args)` runs the `@query`
method of that name at every site, and returns the sum of the results. A *group* is the images of
one patient, slide or scene, and a *left-out* output comes from the head fitted without the image's
group. A *gate* is a site's privacy filter, which adds noise (*jitter*) to the labels:
`examples.targets` has that noise, and `examples.truths` does not. In shapes, N counts images, D
features, C classes and P ridge penalties.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.errors import UsageError
from fedssl.heads.balancing import Balance, apply_correction
from fedssl.heads.bases import bases_for
from fedssl.heads.class_losses import ABSENT_LOGIT, best_candidate, losses_by_scale
from fedssl.heads.examples import Examples
from fedssl.heads.fitted import Fitted, Head, Moments
from fedssl.heads.leaving_out import shares_within_group
from fedssl.heads.logistic import MIN_GROUPS_PER_FEATURE, logistic_gradient, logistic_if_better
from fedssl.heads.queries import BadQuery, query
from fedssl.heads.ridge import PENALTIES, RIDGE_ARGUMENTS, Ridge, left_out_outputs
from fedssl.heads.self_training import (
    SELF_TRAINING_ARGUMENTS,
    left_out_discriminant,
    plan_self_training,
    pseudo_label_sums,
    self_train,
    with_unlabelled,
)
from fedssl.heads.settings import Settings
from fedssl.heads.spectral import view_difference_sums
from fedssl.heads.sums import Ask, Sums
from fedssl.heads.tallies import (
    LOG_ODDS_EDGES,
    auroc,
    class_log_odds,
    conformal_threshold,
    finite_mean,
    histogram_by_truth,
)
from fedssl.heads.task import Task
from fedssl.models.classifier import THRESHOLD_OFFSET
from fedssl.runtime.intervals import FEWEST_TO_VALIDATE
from fedssl.site.messages import nest
from fedssl.storage.scores import Scores

_CONFIDENCE_BINS = 10
_MIN_UNLABELLED_FOR_SPECTRAL_MAP = 100
# Few labels often prefer a single block's features by luck, so its loss is multiplied by this.
_SINGLE_BLOCK_HANDICAP = 1.1
# These apply where too few groups can be left out to choose by.
_DEFAULT_PENALTY_INDEX, _DEFAULT_LOGIT_SCALE = 2, 8.0


class Classes(Task):
    """Predicts one class for each image, by ridge regression on the one-hot labels.

    The penalty and the scale of the logits are chosen by leaving out each group of images in turn.
    With few labels, the head can also use unlabelled images: through a *spectral map*, a linear
    projection that is learned from their augmented views, and through self-training on
    pseudo-labels. With many labels, a logistic regression replaces it if that validates better.
    """

    # The tensors that the server may send to the queries, with a letter for each axis. `mix` is the
    # class prior, which is 0 for a class without labels. `loss_weights` weight each class in the
    # loss. A ridge head's logits are `(outputs * scales + offsets) * logit_scale`.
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
        """Returns the best head, or None if fewer than `min_classes` classes have labels."""
        settings, sizes, counts = self.settings, ask("sizes", {}), ask("counts", {})
        balance = Balance(counts["masses"], counts["groups"], settings)
        if balance.has_labels.sum() < settings.min_classes:
            return None

        sums = ask("moments", balance.fit_args)
        can_leave_out, width = balance.loss_mass > 0, len(sums["total"])
        if can_leave_out and sizes["train/groups"] < MIN_GROUPS_PER_FEATURE * width:
            fitted = self._fit_few_labels(sums, balance, ask)
        else:
            ridge = Ridge(sums, balance.fit_args)
            fitted = _best_ridge(ridge, balance, ask)
            if can_leave_out and settings.steps and sizes["val/groups"] >= FEWEST_TO_VALIDATE:
                fitted = logistic_if_better(fitted, ridge, balance, ask, settings.steps)

        fitted.head = Head(
            fitted.head.weight, fitted.head.bias + ABSENT_LOGIT * ~balance.has_labels
        )
        fitted.extras["shift"] = balance.prior_shift
        if settings.sensitivity:
            odds = ask("left_out_odds", fitted.left_out_args)["odds"]
            fitted.extras[THRESHOLD_OFFSET] = sensitivity_offset(odds, counts["masses"], settings)
        offsets = {THRESHOLD_OFFSET: fitted.threshold_offset, "shift": fitted.prior_shift}
        fitted.tallies = nest("cv", ask("left_out_tallies", fitted.left_out_args | offsets))
        return fitted

    def scores(self, sums: Sums, fitted: Fitted) -> Scores:
        """Returns the per-class and overall scores of one split, from the sites' summed `tally`."""
        confusion = sums["confusion"].round()
        right, images = confusion.diagonal(), confusion.sum(1)
        columns = {
            "images": images.tolist(),
            "recall": (right / images).tolist(),
            "precision": (right / confusion.sum(0)).tolist(),
            "auroc": [auroc(histogram) for histogram in sums["odds"].round()],
        }
        if fitted.threshold_offset.any():  # for two classes, the probability from which each wins
            advantage = fitted.threshold_offset - fitted.prior_shift
            columns["threshold"] = (advantage.flip(0) - advantage).sigmoid().tolist()
        overall = {
            "accuracy": float(right.sum() / images.sum()),
            "balanced_accuracy": finite_mean(columns["recall"]),
            "auroc": finite_mean(columns["auroc"]),
            "calibration_error": float(sums["gaps"].abs().sum() / images.sum()),
        }
        if self.outputs.are_grades:
            grades = confusion.new_tensor([int(name) for name in self.outputs.classes])
            errors = (grades - grades[:, None]).abs()
            overall["mean_error"] = float((confusion * errors).sum() / images.sum())
        return Scores(self.outputs.names, columns, overall, confusion.long().tolist())

    def _fit_few_labels(self, sums: Sums, balance: Balance, ask: Ask) -> Fitted:
        """Returns the best ridge head over several projections of the features.

        `bases_for` lists the projections: all features, single transformer blocks, and spectral
        maps. The head with the lowest left-out loss wins, and is then self-trained if that helps.

        Args:
            sums: The `regression_sums` of all sites' labelled images.
            balance: The class weights.
            ask: Sends a query to all sites.
        """
        settings, sizes = self.settings, ask("sizes", {})
        plan = plan_self_training(settings, sizes, classes=len(balance.prior))
        has_unlabelled = bool(sizes["unlabelled/images"] >= _MIN_UNLABELLED_FOR_SPECTRAL_MAP)
        tries_spectral = settings.spectral and has_unlabelled
        moments = Moments(sums["mass"], sums["total"], sums["gram"], balance.fit_args)
        if plan.steps or tries_spectral:
            moments = with_unlabelled(moments, ask)
        view_grams = None
        if tries_spectral:
            view_grams = ask("view_moments", {})["view_grams"] / moments.mass

        candidates = []
        for basis in bases_for(moments, view_grams, settings.blocks):
            ridge = Ridge(sums, balance.fit_args, basis.matrix)
            fitted = _best_ridge(ridge, balance, ask)
            fitted.moments, fitted.metrics = moments, basis.metrics
            candidates.append((fitted, ridge))
        fitted, ridge = min(candidates, key=lambda candidate: _handicapped_loss(candidate[0]))
        frozen_loss = min(head.loss for head, _ in candidates if not head.metrics["spectral"])
        # `self_train` sets the last two. `evened` means that the sites aligned their pseudo-labels.
        fitted.metrics |= {"frozen_loss": frozen_loss, "self_trained": 0.0, "evened": 0.0}

        if plan.steps:
            fitted = self_train(fitted, ridge, balance, ask, plan)
        if len(candidates) == 1:  # there was no choice of basis to report
            fitted.metrics = {}
        return fitted

    # At a site.

    def regression_examples(self, examples: Examples, args: Sums) -> Examples:
        """Returns the examples with each weight multiplied by its class's, if `args` has those."""
        if "class_weights" not in args:
            return examples
        class_weights = examples.truths @ args["class_weights"]
        return examples._replace(weights=examples.weights * class_weights)

    def tally(self, outputs: Tensor, truths: Tensor, args: Sums) -> Sums:
        """Returns the counts from which `scores` are computed, for N x C logits and one-hot labels.

        - `confusion` is the C x C confusion matrix, with a row for each true class.
        - `odds` is C x 2 x bins: histograms of each class's log-odds on its negatives and
          positives.
        - `gaps` sums correctness (0 or 1) minus confidence in each bin of confidence, for the
          calibration error.

        `args` has two vectors to add to the logits: the threshold offset before the argmax, and the
        `shift` to the real class prior before the softmax.
        """
        labels, classes = truths.argmax(dim=1), truths.shape[1]
        predictions = (outputs + args[THRESHOLD_OFFSET]).argmax(dim=1)
        probabilities = (outputs + args["shift"]).softmax(dim=1)
        confidence = probabilities.gather(1, predictions[:, None])[:, 0]
        bins = (confidence * _CONFIDENCE_BINS).long().clamp(0, _CONFIDENCE_BINS - 1)
        confusion = (labels * classes + predictions).bincount(minlength=classes**2)
        gaps = (predictions == labels).double() - confidence
        return {
            "confusion": confusion.view(classes, classes).double(),
            "gaps": outputs.new_zeros(_CONFIDENCE_BINS).index_add(0, bins, gaps),
            "odds": histogram_by_truth(class_log_odds(outputs), truths),
        }

    def left_out_logits(self, examples: Examples, left_out_args: Sums) -> Tensor:
        """Returns the fitted head's N x C logits, as if each row's group had been left out.

        `left_out_args` is the head's `Fitted.left_out_args`. A class without labels gets a very low
        logit.
        """
        if "gains" in left_out_args:  # only a ridge head has these
            (outputs,) = self._left_out_candidates(examples, left_out_args)
            logits = outputs * left_out_args["logit_scale"]
        else:  # a logistic head has so many groups that one more or less makes no difference
            logits = F.linear(examples.features, left_out_args["weight"], left_out_args["bias"])
        return logits + ABSENT_LOGIT * (left_out_args["mix"] == 0)

    @query()
    def counts(self, examples: Examples, args: Sums) -> Sums:
        """Returns each class's summed image weights as `masses`, and its number of `groups`."""
        groups = shares_within_group(examples.truths, examples.groups).sum(0)
        return {"masses": examples.weights @ examples.truths, "groups": groups}

    @query()
    def own_outputs(self, examples: Examples, args: Sums) -> Sums:
        """Returns P x C `outputs`: each class's left-out output, summed over that class's images.

        The images are picked by their jittered targets. By their true labels, a class's only image
        would give an exact equation for its features at each penalty.
        """
        by_penalty = left_out_outputs(examples, args)
        sums = [examples.weights @ (outputs * examples.targets) for outputs in by_penalty]
        return {"outputs": torch.stack(sums)}

    @query()
    def left_out(self, examples: Examples, args: Sums) -> Sums:
        """Returns the left-out cross-entropy as `losses`: candidate heads x logit scales."""
        candidates = self._left_out_candidates(examples, args)
        losses = [losses_by_scale(outputs, examples, args) for outputs in candidates]
        return {"losses": torch.stack(losses)}

    @query()
    def left_out_odds(self, examples: Examples, args: Sums) -> Sums:
        """Returns C x 2 x bins `odds`: histograms of left-out log-odds, by negative and positive.

        A group counts once for each class that it has.
        """
        log_odds, truths = class_log_odds(self.left_out_logits(examples, args)), examples.truths
        weights = shares_within_group(truths, examples.groups)
        return {"odds": histogram_by_truth(log_odds, truths, weights)}

    @query()
    def left_out_tallies(self, examples: Examples, args: Sums) -> Sums:
        """Returns the counts (`tally`) of the left-out predictions for the training images."""
        return self.tally_examples(self.left_out_logits(examples, args), examples, args)

    @query()
    def gradient(self, examples: Examples, args: Sums) -> Sums:
        """Returns a logistic head's summed `loss`, and its gradient as `weight` and `bias`."""
        return logistic_gradient(self.regression_examples(examples, args), args)

    @query("val")
    def validation(self, examples: Examples, args: Sums) -> Sums:
        """Scores the head with the `weight` and `bias` in `args` on the validation images.

        `losses` is its summed cross-entropy at each of a grid of logit scales. `right` is the
        summed weight of the images that it classifies correctly. Both weight the classes by
        `loss_weights`.
        """
        logits = F.linear(examples.features, args["weight"], args["bias"])
        predictions = (logits + ABSENT_LOGIT * (args["mix"] == 0)).argmax(dim=1)
        is_right = F.one_hot(predictions, logits.shape[1]) * examples.truths
        right = examples.weights @ is_right @ args["loss_weights"]
        return {"losses": losses_by_scale(logits, examples, args), "right": right}

    @query("unlabelled")
    def unlabelled_moments(self, examples: Examples, args: Sums) -> Sums:
        """Returns the sums from which the unlabelled features' mean and covariance follow.

        `mass` sums the weights, `total` the weighted features (D), and `gram` their weighted outer
        products (D x D).
        """
        weighted = examples.features * examples.weights[:, None]
        gram = examples.features.T @ weighted
        return {"mass": examples.weights.sum(), "total": weighted.sum(0), "gram": gram}

    @query("unlabelled")
    def view_moments(self, examples: Examples, args: Sums) -> Sums:
        """Returns `view_grams`, from which the server learns a spectral map.

        For each augmented view, it is half the weighted sum of the D x D outer products of an
        image's features minus the view's.

        Raises:
            BadQuery: If the run's settings have no spectral map.
        """
        if not self.settings.spectral:
            raise BadQuery("the run's terms have no spectral map")
        return view_difference_sums(examples)

    @query("unlabelled")
    def guesses(self, examples: Examples, args: Sums) -> Sums:
        """Returns the pseudo-labels' class `counts` and C x D feature `sums`, for self-training."""
        return pseudo_label_sums(examples, args)

    def _left_out_candidates(self, examples: Examples, args: Sums) -> Iterator[Tensor]:
        """Yields the N x C left-out outputs of each candidate head, before its logits are scaled.

        There is a candidate for each ridge penalty. Self-training blends the ridge head with a
        linear discriminant, and then there is a candidate for each blending weight in
        `args["shares"]`.
        """
        examples = self.regression_examples(examples, args)
        for outputs, offsets in zip(left_out_outputs(examples, args), args["offsets"], strict=True):
            ridge = outputs * args["scales"] + offsets
            if "shares" in args:
                discriminant = left_out_discriminant(examples, args)
                yield from (ridge.lerp(discriminant, share) for share in args["shares"])
            else:
                yield ridge


def sensitivity_offset(
    odds: Tensor, label_counts: Tensor, settings: Settings, edges: Tensor = LOG_ODDS_EDGES
) -> Tensor:
    """Returns the offsets to two logits with which the wanted share of positives is found.

    Args:
        odds: The 2 x 2 x bins `histogram_by_truth` of both classes' log-odds.
        label_counts: How many labels each class has. By default the rarer is the positive one.
        settings: They give the `sensitivity`, and perhaps the `positive` class.
        edges: The edges of the histogram's bins.
    """
    assert settings.sensitivity
    rarer = int(label_counts[1] <= label_counts[0] + 1e-6)
    positive = rarer if settings.positive is None else settings.positive
    offset = torch.zeros(2, dtype=torch.float64)
    offset[positive] = -conformal_threshold(odds[positive, 1], edges, settings.sensitivity)
    return offset


def _handicapped_loss(fitted: Fitted) -> float:
    """Returns the loss by which heads are compared, raised for one that reads a single block."""
    return fitted.loss * (_SINGLE_BLOCK_HANDICAP if fitted.metrics["block"] else 1.0)


def _best_ridge(ridge: Ridge, balance: Balance, ask: Ask) -> Fitted:
    """Returns the ridge head at the penalty and the logit scale with the lowest left-out loss."""
    correction = balance.corrections(ridge, PENALTIES, ask)
    loss, scale, best = torch.nan, _DEFAULT_LOGIT_SCALE, _DEFAULT_PENALTY_INDEX
    if balance.loss_mass:
        args = ridge.left_out_args(*PENALTIES) | correction | balance.loss_args
        loss, scale, best = best_candidate(ask("left_out", args)["losses"])
        loss /= balance.loss_mass
    penalty = PENALTIES[best]
    correction["offsets"] = correction["offsets"][[best]]
    left_out_args = ridge.left_out_args(penalty) | correction | balance.loss_args
    left_out_args["logit_scale"] = torch.tensor(scale)
    head = apply_correction(ridge.head(penalty), correction).times(scale)
    return Fitted(head, loss, left_out_args, moments=ridge.moments)
