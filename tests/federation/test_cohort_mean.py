"""Statistics of the cohort inside a loss, against the same loss on the pooled batch."""

import copy
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import SMALL, federation, fitted, identical, state, trainer, watched
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_same_loss

import fedssl
from fedssl import Average, FedAvg, SimCLR
from fedssl.exchange import simulator
from fedssl.losses.verification import cluster_verification, moment_verification, reliability

TINY = SMALL | {"encoder": "tiny_cnn"}


class Seeing(Average):
    """Notes the batches that each client is about to train on."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def train(self, site):
        self.seen.append((list(site.batches()), self.weigh(site.client)))
        super().train(site)


class DCCO(fedssl.Method):
    def objective(self, z1, z2):
        mean = self.cohort_mean("mean", torch.stack([z1, z2]).mean(dim=1))
        cross = self.cohort_mean("cross", z1.T @ z2 / len(z1)) - mean[0].outer(mean[1])
        return (cross - torch.eye(len(cross))).square().sum()


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def gradient(loss, model):
    return flat(torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True))


def one_round(data, method, **options):
    """The model before, what the clients saw, and the mean update over the negated rate."""
    options = {"server": FedAvg(), "clients_per_round": 3, "local_steps": 1} | options
    module = federation(data, method, algorithm=Seeing(), **options)
    before = copy.deepcopy(module.method)
    trainer(1).fit(module)
    moved = flat(before.parameters()) - flat(module.method.parameters())
    return before, module.algorithm.seen, moved.detach() / method.lr


def pooled(batches):
    views = torch.cat([batch.views for batch in batches], dim=1)
    return replace(batches[0], views=views, indices=torch.cat([b.indices for b in batches]))


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("cls", [fedssl.VICReg, fedssl.BarlowTwins, fedssl.SpectralCL, DCCO])
def test_the_mean_update_is_the_gradient_of_the_pooled_batch(data, cls, secure):
    own = {} if cls is DCCO else {"statistics": "cohort"}
    whole_and_unequal = {"partition": fedssl.QuantitySkew(clients=3), "batch_size": 100}
    method = cls(**TINY, **own, lr=1)
    masks = {"secure_aggregation": True, "secure_bits": 32} if secure else {}
    model, seen, update = one_round(data, method, **masks, **whole_and_unequal)
    batches = [batch for (batch,), _ in seen]
    assert len(set(map(len, batches))) > 1
    model.statistics = "client"  # the usual formula, which for Barlow Twins is lightly's
    assert relative_error(update, gradient(model.loss(pooled(batches)), model)) < 1e-5
    separate = sum(len(b) * gradient(model.loss(b), model) for b in batches) / len(data.train)
    assert relative_error(update, separate) > 0.01


@pytest.mark.parametrize("cls", [fedssl.VICReg, fedssl.BarlowTwins, fedssl.SpectralCL])
def test_without_a_federation_the_cohort_is_the_batch(cls):
    z = [torch.randn(9, 8, generator=torch.manual_seed(k)).requires_grad_() for k in range(2)]
    cohort, client = (cls(**TINY, statistics=whose) for whose in ("cohort", "client"))
    assert_same_loss(cohort.objective(*z), client.objective(*z), z)
    assert (cohort.head_norm, client.head_norm) == ("group", "batch")


@given(st.integers(0, 1000), st.floats(0.3, 2))
def test_the_closed_form_is_the_limit_of_drawing_strangers(seed, temperature):
    torch.manual_seed(seed)
    means, raw = F.normalize(torch.randn(6, 5) + 1), torch.randn(4, 5, requires_grad=True)
    embeddings, first, second = F.normalize(raw), means.mean(dim=0), means.T @ means / 6
    strangers = first + torch.randn(200_000, 6) @ (means - first) / 6**0.5
    logits, own = embeddings @ strangers.T / temperature, embeddings @ means[0] / temperature
    expected = (own.logaddexp(logits.logsumexp(dim=1) + math.log(128 / 200_000)) - own).mean()
    verdict = moment_verification(embeddings, means[0], first, second, temperature)
    slopes = (
        torch.autograd.grad(each, raw, retain_graph=True) for each in (verdict.loss, expected)
    )
    torch.testing.assert_close(*slopes, rtol=0.05, atol=0.01)
    assert verdict.loss.item() == pytest.approx(expected.item(), abs=0.02)
    assert verdict.metrics["accuracy"] == pytest.approx(
        (own[:, None] > logits).float().mean().item(), abs=0.01
    )


@pytest.mark.parametrize("apart", [0, 0.02, 0.1])
def test_reliability_is_the_share_of_the_spread_that_the_clients_true_means_make(apart):
    truths = F.normalize(1 + 8 * apart * torch.randn(400, 1, 64), dim=2)
    batches = truths + 0.1 * torch.randn(400, 32, 64)
    means = F.normalize(batches.mean(dim=1))
    expected = truths[:, 0].var(dim=0).sum() / means.var(dim=0).sum()
    found = torch.stack([reliability(batch, means.mean(dim=0)) for batch in batches])
    assert found.mean().item() == pytest.approx(expected.item(), abs=0.03)


def verification_gradient(model, seen):
    """By a naive loop, in which each batch has a mean of its own."""
    total = sum(weight for _, weight in seen)
    parts = [
        (
            weight / total / len(batches),
            F.normalize(model.verifier.head(model(b.views.flatten(0, 1)))),
        )
        for batches, weight in seen
        for b in batches
    ]
    means = [F.normalize(e.detach().mean(dim=0), dim=0) for _, e in parts]
    first = sum(share * d for (share, _), d in zip(parts, means, strict=True))
    second = sum(share * d.outer(d) for (share, _), d in zip(parts, means, strict=True))
    loss = sum(
        share
        * reliability(sum(e.chunk(2)) / 2, first)
        * moment_verification(e, d, first, second, 0.2).loss
        for (share, e), d in zip(parts, means, strict=True)
    )
    return gradient(2 * model.user_verification * loss, model)


@pytest.mark.parametrize("steps", [1, 3])
def test_verification_is_taken_at_the_global_weights_beside_plain_steps(data, steps):
    options = {"partition": fedssl.KClasses(clients=3, classes=1), "local_steps": steps}
    options["views"] = fedssl.Views(crop_min=1, flip=0, jitter=0, grey=0)
    model, seen, update = one_round(data, SimCLR(**TINY, user_verification=2), **options)
    plain = one_round(data, SimCLR(**TINY), **options)[2]
    added = update - F.pad(plain, (0, len(update) - len(plain)))
    assert relative_error(added, steps * verification_gradient(model, seen)) < 1e-3


def test_cluster_verification_pays_the_information_that_the_class_has_of_the_client():
    """With clusters that are the classes, the loss nears minus their mutual information."""
    mixes = torch.tensor([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6], [0.2, 0.5, 0.3]])
    classes = [torch.repeat_interleave((1000 * mix).round().long()) for mix in mixes]
    shares = mixes.mean(dim=0)
    losses = [cluster_verification(F.one_hot(c).float(), shares, power=1).loss for c in classes]
    information = (mixes * (mixes / shares).log()).sum() / 3
    assert float(sum(losses)) / 3 == pytest.approx(-float(information), abs=0.01)


@given(st.integers(0, 1000), st.integers(1, 5))
def test_cluster_verification_stays_finite_under_any_noise(seed, images):
    logits = (9 * torch.randn(images, 4, generator=torch.manual_seed(seed))).requires_grad_()
    loss = cluster_verification(logits.softmax(dim=1), torch.randn(4)).loss
    assert torch.cat([loss[None], torch.autograd.grad(loss, logits)[0].flatten()]).isfinite().all()


def test_the_update_from_clusters_is_that_of_a_loop_over_each_clients_images(data):
    options = {"partition": fedssl.QuantitySkew(clients=3), "views": fedssl.Views(count=3)}
    method = SimCLR(**TINY, user_verification=2, user_vectors="clusters")
    model, seen, update = one_round(data, method, **options)
    plain = one_round(data, SimCLR(**TINY), **options)[2]

    def memberships(views):
        mean = F.normalize(model.verifier.head(model(views))).mean(dim=0)
        return (mean / mean.norm() / 0.2).softmax(dim=0)

    total = sum(weight for _, weight in seen)
    clients = [(w / total, list(map(memberships, b.views.unbind(1)))) for (b,), w in seen]
    shares = sum(share * sum(images) / len(images) for share, images in clients)
    loss, fixed = (
        F.kl_div(torch.full((32,), 1 / 32).log(), shares, reduction="sum"),
        shares.detach(),
    )
    for share, images in clients:
        for image in images:
            mix = sum(other.detach() for other in images if other is not image)
            mix = F.normalize(fixed * (mix / fixed) ** 2.5, p=1, dim=0)
            loss = loss - share / len(images) * ((image * mix / fixed).sum() + 0.02).log()
    added = update - F.pad(plain, (0, len(update) - len(plain)))
    assert relative_error(added, gradient(2 * 2 * loss, model)) < 1e-3


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("room", [1, 2**30])
def test_keeping_the_first_pass_changes_nothing_and_saves_it(data, monkeypatch, steps, room):
    def run():
        calls, method = [], SimCLR(**TINY, user_verification=2)
        module = federation(data, method, local_steps=steps, clients_per_round=3)
        method.encoder.backbone.register_forward_hook(lambda *_: calls.append(1))
        trainer(2).fit(module)
        return state(module), len(calls)

    monkeypatch.setattr(simulator, "_GRAPH_BUDGET", 0)
    separate, all_passes = run()
    monkeypatch.setattr(simulator, "_GRAPH_BUDGET", room)
    kept, passes = run()
    assert identical(kept, separate)
    assert all_passes - passes == 2 * (3 * steps if room > 1 else 1)


class SendsOtherWeights(fedssl.Average):
    def send(self, round, client):
        return fedssl.Message({name: 0.7 * weight for name, weight in round.weights.items()})


class ShrinksBehindAutogradsBack(fedssl.Average):
    def download(self, site):
        next(site.model.encoder.parameters()).data.mul_(-0.5)


class MovesTheWeightsInMemory(fedssl.Average):
    def train(self, site):
        site.fit()
        for weight in site.model.parameters():
            weight.data = weight.data.clone()


class FitsTwice(fedssl.Average):
    def train(self, site):
        site.fit()
        site.fit()


class FitsOnOwnLabels(fedssl.Average):
    def train(self, site):
        site.fit(labels=site.rows % 3)


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize(
    "cls",
    [
        SendsOtherWeights,
        ShrinksBehindAutogradsBack,
        MovesTheWeightsInMemory,
        FitsTwice,
        FitsOnOwnLabels,
    ],
)
def test_no_hook_makes_a_kept_pass_differ_from_a_new_one(image_folder, monkeypatch, cls, steps):
    data = fedssl.ImageData(str(image_folder), label_fraction=0.5)

    def run():
        method = SimCLR(**TINY, user_verification=2)
        return state(fitted(data, method, rounds=1, algorithm=cls(), local_steps=steps))

    kept = run()
    monkeypatch.setattr(simulator, "_GRAPH_BUDGET", 0)
    assert identical(kept, run())


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("cls", [fedssl.MoCo, fedssl.BYOL, fedssl.ISogCLR])
def test_the_extra_passes_leave_no_trace(data, cls, steps):
    class Asking(cls):
        def loss(self, batch):
            noise = torch.rand(())
            return (1 + noise) * super().loss(batch) + 0 * self.cohort_mean("noise", noise)

    class Silent(cls):
        def loss(self, batch):
            return (1 + torch.rand(())) * super().loss(batch)

    asking, silent = (
        state(fitted(data, kind(**TINY, norm="batch"), local_steps=steps, server=FedAvg()))
        for kind in (Asking, Silent)
    )
    torch.testing.assert_close(asking, silent, rtol=1e-3, atol=1e-4)


def test_a_sites_batches_are_those_that_its_next_fit_trains_on(data):
    trained, promised = [], []

    class Noting(SimCLR):
        def loss(self, batch):
            if torch.is_grad_enabled():  # and so not the trial on a made-up batch
                trained.append(batch.views)
            return super().loss(batch)

    class Twice(Average):
        def train(self, site):
            for _ in range(2):
                batches, other = site.batches(), next(iter(site.fresh_batches()))
                assert not torch.equal(other.views, next(iter(batches)).views)
                promised.extend(batch.views for batch in batches)
                site.fit()

    fitted(data, Noting(**TINY), algorithm=Twice(), rounds=1, local_steps=2)
    assert len(trained) == 8
    assert torch.equal(torch.stack(trained), torch.stack(promised))


def test_the_weights_are_counted_once_beside_two_moments(data):
    visits = watched(algorithm := Average())
    method = SimCLR(**TINY, user_verification=1)
    module = fitted(data, method, rounds=1, clients_per_round=3, algorithm=algorithm)
    metrics, model = module.trainer.callback_metrics, sum(t.nbytes for t in module.weights.values())
    assert metrics["comm/bytes_down"] == 3 * (model + 4 * (64 + 64**2) + 4)
    assert metrics["comm/bytes_up"] == 3 * (model + 4 * (64 + 64**2) + 8)
    assert [visit.received.extras for visit in visits] == [{}] * 3


@pytest.mark.parametrize("steps", [1, 2])
def test_the_head_learns_to_tell_skewed_clients_apart_under_masks(data, steps):
    options = {"partition": fedssl.KClasses(clients=3, classes=1), "clients_per_round": 3}
    options |= {"views": fedssl.Views(crop_min=1, flip=0, jitter=0, grey=0), "local_steps": steps}
    method = SimCLR(**TINY, user_verification=1)
    module = fitted(data, method, rounds=16, secure_aggregation=True, **options)
    assert module.trainer.callback_metrics["verification/accuracy"] > 0.85


def elsewhere(method, z):
    return method.cohort_mean("unseen", z.mean())


class Indirect(fedssl.Method):
    def objective(self, z1, z2):
        return elsewhere(self, z1)


class Unforeseen(fedssl.Method):
    def objective(self, z1, z2):
        return elsewhere(self, z1) if self.progress.done else z1.mean()


class Repeating(fedssl.Method):
    def objective(self, z1, z2):
        return self.cohort_mean("same", z1.mean()) + self.cohort_mean("same", z2.mean())


class Unaveraged(fedssl.Method):
    def objective(self, z1, z2):
        return self.cohort_mean("rows", z1).sum()


@pytest.mark.parametrize(
    ("method", "options", "words"),
    [
        (Unforeseen(**TINY), {}, "call it in every step"),
        (Indirect(**TINY), {"algorithm": fedssl.FedBuff()}, "no cohort that shares one model"),
        (Repeating(**TINY), {}, "twice"),
        (Unaveraged(**TINY), {}, "same names and shapes"),
        (DCCO(**TINY), {"algorithm": fedssl.baselines.Alone()}, "each has its own"),
        (SimCLR(**TINY, user_verification=1), {"clients_per_round": 1}, "--clients_per_round"),
    ],
)
def test_what_cannot_be_pooled_is_refused(data, method, options, words):
    with pytest.raises(fedssl.UsageError, match=words):
        fitted(data, method, **options)


def test_a_call_from_outside_the_class_is_found_without_being_declared(data):
    assert list(fitted(data, Indirect(**TINY)).trial.values) == ["unseen"]


def test_the_noise_of_privacy_does_not_switch_verification_off(data):
    def updates(weight):
        privacy = fedssl.Privacy(noise_multiplier=1, seed=1)
        options = {"clients_per_round": 4, "privacy": privacy, "server": fedssl.FedAvg()}
        return state(fitted(data, SimCLR(**TINY, user_verification=weight), 1, **options))

    assert not identical(updates(1), updates(2))


class Projecting(fedssl.Method):
    def objective(self, z1, z2):
        axis = self.cohort_rng("axis").normal(size=z1.shape[1])
        DRAWS.append((self.run_seed, self.progress.done, axis[0]))
        return self.cohort_mean("mean", (z1 @ z1.new_tensor(axis)).mean()).square()


DRAWS = []


def test_the_cohorts_generator_draws_alike_within_a_round_and_anew_for_each_round_and_seed(data):
    DRAWS.clear()
    for seed, one_batch in [(0, False), (0, True), (1, False)]:
        fitted(data, Projecting(**TINY), seed=seed, local_steps=1, one_batch=one_batch)
    assert len(set(DRAWS)) == len({draw for *_, draw in DRAWS}) == 2 * 2
