import copy
from pathlib import Path

import numpy as np
import oracles
import pytest
import torch
import torch.nn.functional as F
from helpers import SMALL, batch_of, built, federation, fitted, identical, state, summary, trainer
from oracles import assert_same_loss, views_of

import fedssl
from fedssl import ImageData, SimCLR, SimSiam, SpectralCL, Supervised
from fedssl.baselines import CBAFed, Consistency, SemiFed
from fedssl.callbacks import HeadAccuracy, LinearProbe
from fedssl.data import ImageSet

LABELS = [0, -1, 1, 0, 2, 1, -1, 0]


@pytest.fixture(scope="module")
def few(image_folder):
    return ImageData(str(image_folder), label_fraction=0.3)


def within_labels(method, z1, z2):
    """Class by class. The image that is alone in class 2 has no negative, and is skipped."""
    groups, paired = [[0, 3, 7], [2, 5]], [0, 2, 3, 5, 7]
    if isinstance(method, SimCLR):
        losses = [oracles.contrast(views_of(z1[g], z2[g]), oracles.cosine(0.5)) for g in groups]
        return (3 * losses[0] + 2 * losses[1]) / 5
    if isinstance(method, SpectralCL):
        labels = [LABELS[row] for row in paired]
        return oracles.spectral(z1[paired], z2[paired], 1, lambda i, k: labels[i] == labels[k])
    p1, p2 = method.predictor(torch.cat([z1, z2])).chunk(2)
    cosines = F.cosine_similarity(p1, z2.detach()) + F.cosine_similarity(p2, z1.detach())
    return -cosines[[*paired, 4]].mean() / 2


@pytest.mark.parametrize("verification", [0, 0.5])
@pytest.mark.parametrize("cls", [SimCLR, SpectralCL, SimSiam])
def test_the_label_terms_add_to_any_objective(cls, verification):
    weights = {"label_weight": 0.7, "label_contrast": 0.4, "user_verification": verification}
    method, batch = (
        built(cls, labelled=True, user_vectors="learned", **weights),
        batch_of(8, labels=LABELS),
    )
    features, known = method.encoder(batch.views.flatten(0, 1)), batch.labels >= 0
    z = method.projector(features).chunk(2)
    reference = method.objective(*z) + 0.4 * 6 / 8 * within_labels(method, *z)
    for view in features.chunk(2):
        reference += 0.7 * F.cross_entropy(method.label_head(view[known]), batch.labels[known])
        reference += verification and verification * method.verifier(view, batch.client)
    assert_same_loss(method.loss(batch), reference, list(method.encoder.parameters()), 1e-3)


@pytest.mark.parametrize("is_normalised", [True, False])
def test_only_the_normalised_head_descends_on_long_and_nearly_parallel_features(is_normalised):
    head = built(Supervised, labelled=True).label_head
    head = head if is_normalised else torch.nn.Linear(head.in_features, 3)
    features = 1 + torch.rand(60, head.in_features, generator=torch.Generator().manual_seed(0))
    labels, optimizer, path = torch.arange(60) % 3, torch.optim.SGD(head.parameters(), 0.1), []
    for _ in range(20):
        optimizer.zero_grad()
        (loss := 2 * F.cross_entropy(head(features), labels)).backward()
        optimizer.step()
        path.append(loss.item())
    assert (np.diff(path) < 0).all() == is_normalised


def test_the_normalised_head_is_linear_in_standardised_rows():
    head = built(Supervised, labelled=True).label_head
    width = head.in_features
    features = torch.rand(5, width)
    rows = 4 * F.layer_norm(features, [width], eps=0) / width**0.5
    torch.testing.assert_close(head(features), rows @ head.weight.T + head.bias)
    torch.testing.assert_close(head(torch.zeros(1, width))[0], head.bias)


@pytest.mark.parametrize("cls", [SimCLR, SpectralCL, SimSiam])
def test_a_batch_without_labels_has_the_plain_loss(cls):
    method, batch = built(cls, labelled=True), batch_of()
    plain = built(cls, labelled=True, label_weight=0, label_contrast=0)
    plain.load_state_dict(method.state_dict(), strict=False)
    assert method.loss(batch).item() == pytest.approx(plain.loss(batch).item())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cls", "options"),
    [
        *[(cls, {}) for cls in (SimCLR, SpectralCL, SimSiam, Supervised)],
        (Consistency, {"algorithm": SemiFed(every=1, confidence=0)}),
        (Supervised, {"algorithm": CBAFed(threshold=0), "server": fedssl.FedAvg()}),
    ],
)
def test_training_sees_the_visible_labels_and_no_hidden_one(few, cls, options):
    def weights(changed):
        other = copy.copy(few)
        labels = torch.where(changed, (few.train.labels + 1) % 3, few.train.labels)
        other.train = ImageSet(few.train.pixels, labels)
        return state(fitted(other, cls(**SMALL), **options))

    hidden = federation(few).visible_labels < 0
    original = weights(torch.zeros_like(hidden))
    assert identical(weights(hidden), original)
    assert not identical(weights(~hidden), original)


def test_each_client_sees_its_share_or_a_share_of_clients_see_all(image_folder):
    def shares(labels_by):
        data = ImageData(str(image_folder), label_fraction=0.4, labels_by=labels_by)
        module = federation(data, partition=fedssl.LabelSkew(clients=5))
        return sorted(int((module.visible_labels[c.rows] >= 0).sum()) for c in module.clients)

    assert (shares("image"), shares("client")) == ([5] * 5, [0, 0, 0, 13, 13])


@pytest.mark.parametrize("pooled", [False, True])
def test_supervised_trains_on_the_labelled_images_alone(few, pooled):
    seen = []

    class Spy(Supervised):
        def loss(self, batch):
            seen.extend(batch.indices.tolist())
            return super().loss(batch)

    module = federation(few, Spy(**SMALL), clients_per_round=4)
    seen.clear()  # of the trial on a made-up batch
    trainer(1).fit(*([Spy(**SMALL), fedssl.Pooled.matching(module)] if pooled else [module]))
    assert sorted(seen) == np.flatnonzero(module.visible_labels >= 0).tolist()


def test_the_head_is_scored_and_the_probe_keeps_to_the_visible_labels(few):
    module = fitted(few, callbacks=[HeadAccuracy(), LinearProbe()])
    guesses = module.method.label_head(module(few.test.pixels / 255)).argmax(dim=1)
    metrics = module.trainer.callback_metrics
    assert metrics["head/accuracy"] == pytest.approx((guesses == few.test.labels).float().mean())
    assert metrics["probe/labels"] == 20


def test_the_run_says_which_labels_it_uses(train, capsys):
    run = train("--data.label_fraction=0.3", "--probe.hidden_labels")
    out = capsys.readouterr().out
    assert "Training sees 20 labels" in out
    assert "hidden ones too" in out
    assert summary(run)["probe/labels"] == 65


def test_supervised_without_labels_is_refused(tiny, refused):
    assert "--data.label_fraction" in refused(*tiny, "--method=Supervised")
    assert not Path("runs").exists()
