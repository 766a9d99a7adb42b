"""Each baseline in its limiting case, and its own mechanism against its formula."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    ROOT,
    SMALL,
    batch_of,
    built,
    federation,
    fitted,
    identical,
    state,
    summary,
    trainer,
    watched,
)
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback
from oracles import assert_same_loss, projections
from scipy.spatial.distance import pdist
from scipy.stats import spearmanr

import fedssl
from fedssl import BYOL, Average, FedAvg, ImageData, SimCLR, Supervised
from fedssl import baselines as b
from fedssl.baselines.cbafed import pseudo_labels
from fedssl.baselines.hetero_ssfl import cka
from fedssl.baselines.orchestra import balanced_kmeans, sinkhorn
from fedssl.evaluation import embed
from fedssl.federation import unnest
from fedssl.options.layers import read_arguments
from fedssl.run.building import make_parts
from fedssl.run.parsing import parse
from fedssl.runtime.seeding import stream

EQUAL = Average(weighting="equal")
FEDERATED = sorted({path.stem for path in ROOT.glob("configs/baselines/*")} - {"pooled"})
# So that two rounds reach each mechanism, and train on every image once.
QUICK = {
    "cbafed": "--data.label_fraction=1 --algorithm.warmup=0 --algorithm.labelled_fits=1",
    "fedca": "--algorithm.pretrain_steps=1",
    "hetero_ssfl": "--encoder=small_cnn",
    "orchestra": "--algorithm.server_steps=1",
    "semifed": "--algorithm.every=1",
}


@pytest.fixture(scope="module")
def public(image_folder):
    return ImageData(str(image_folder), public_fraction=0.2)


@pytest.fixture(scope="module")
def few(image_folder):
    return ImageData(str(image_folder), label_fraction=0.25)


def run(data, cls, algorithm, rounds=3, cohort=4, callbacks=(), **settings):
    method = cls(**SMALL | {"lr": 0.02} | settings)
    options = {"algorithm": algorithm, "server": FedAvg(), "clients_per_round": cohort}
    return fitted(data, method, rounds, callbacks, **options)


def weights(*args, **kwargs):
    return state(run(*args, **kwargs).method)


def returns(visits):
    """Each visit after a client's first, with that client's previous one."""
    last = {}
    for visit in visits:
        if visit.client in last:
            yield last[visit.client], visit
        last[visit.client] = visit


def part(tensors, *prefixes):
    return {name: tensor for name, tensor in tensors.items() if name.startswith(prefixes)}


def test_fedu_and_fedema_contain_federated_byol(data):
    plain = weights(data, BYOL, Average(), cohort=3)
    assert identical(weights(data, BYOL, b.FedU(threshold=1e30), cohort=3), plain)
    assert identical(weights(data, BYOL, b.FedEMA(scale=0), cohort=3), plain)


def test_fedu_keeps_the_predictor_of_a_client_that_drifted(data):
    def drift(visit):
        return np.mean([d.norm() for d in visit.update.delta.values() if d.ndim == 4])

    first = watched(algorithm := b.FedU())
    run(data, BYOL, algorithm, rounds=1)
    threshold = float(np.median([drift(visit) for visit in first]))
    visits = watched(algorithm := b.FedU(threshold))
    run(data, BYOL, algorithm)
    for last, now in returns(visits):
        source = last.end if drift(last) >= threshold else now.received.weights
        assert identical(part(now.start, "predictor"), part(source, "predictor"))
        assert identical(part(now.start, "encoder"), part(now.received.weights, "encoder"))
        assert identical(part(now.start, "target"), part(last.end, "target"))
    assert {drift(last) >= threshold for last, _ in returns(visits)} == {True, False}


@pytest.mark.parametrize("scale", [None, 0.5, 1e6])
def test_fedema_blends_by_the_distance_from_the_global_encoder(data, scale):
    visits, scales = watched(algorithm := b.FedEMA(scale, first_share=0.6)), {}
    module = run(data, BYOL, algorithm, rounds=4, cohort=3)
    names = [name for name, p in module.method.named_parameters() if p.requires_grad]
    for last, now in returns(visits):
        new = now.received.weights
        d = sum((new[k] - last.end[k]).square().sum() for k in names if "predictor" not in k) ** 0.5
        mu = min(scales.setdefault(now.client, scale or 0.6 / d) * d, 1)
        expected = new | {k: mu * last.end[k] + (1 - mu) * new[k] for k in names}
        torch.testing.assert_close(now.start, expected | part(last.end, "target"))
    assert len(list(returns(visits))) > len(scales)


def test_fedema_can_reset_a_client_that_was_absent(data):
    visits = watched(algorithm := b.FedEMA(reset_absent=True))
    run(data, BYOL, algorithm, rounds=5, cohort=2)
    outcomes = {
        (
            now.round - last.round > 1,
            identical(part(now.start, "enc"), part(now.received.weights, "enc")),
        )
        for last, now in returns(visits)
    }
    assert outcomes == {(True, True), (False, False)}


def test_ldawa_warms_up_as_averaging_then_discounts_each_tensor_by_its_cosine(data):
    assert identical(weights(data, SimCLR, b.LDAWA(warmup=3)), weights(data, SimCLR, Average()))
    visits = watched(algorithm := b.LDAWA(warmup=0))
    result = weights(data, SimCLR, algorithm, rounds=1, norm="batch", lr=1)
    for name, old in visits[0].received.weights.items():
        news = [visit.end[name] for visit in visits]
        if old.is_floating_point():
            cosines = [
                F.cosine_similarity(n.flatten(), old.flatten(), 0) if old.any() else 1 for n in news
            ]
            torch.testing.assert_close(result[name], sum(map(torch.mul, news, cosines)) / 4)


@pytest.mark.parametrize(("new", "expected"), [([6.0, 8], [6.0, 8]), ([-4.0, 3], [0.0, 0])])
def test_ldawa_keeps_a_parallel_tensor_and_drops_an_orthogonal_one(new, expected):
    old = torch.tensor([3.0, 4])
    assert (old + b.ldawa._discount(old, torch.tensor(new) - old)).tolist() == expected


def test_alone_nothing_travels_and_no_client_affects_another(data):
    together, apart = (
        run(data, SimCLR, b.Alone()),
        federation(data, SimCLR(**SMALL, lr=0.02), algorithm=b.Alone()),
    )
    apart.sample = lambda progress: [apart.clients[2]]
    trainer(3).fit(apart)
    assert identical(together.states.load(2), apart.states.load(2))
    assert not identical(together.states.load(2), together.states.load(1))
    metrics = together.trainer.callback_metrics
    assert metrics["comm/bytes_up"] == metrics["comm/bytes_down"] == 0


def test_several_models_are_each_saved_and_their_scores_averaged(train, data):
    folder = train("--algorithm=Alone", "--algorithm.scored=3", "--clients_per_round=4")
    encoders = [fedssl.load_encoder(path) for path in sorted(folder.glob("encoders/*"))]
    ranks = [fedssl.evaluation.effective_rank(embed(e, data.train.pixels)) for e in encoders]
    assert len(set(ranks)) == 3
    assert summary(folder)["rank/effective"] == pytest.approx(np.mean(ranks), rel=1e-5)
    assert identical(state(fedssl.load_encoder(folder)), state(encoders[0]))


def test_fedsc_clients_gradients_add_up_to_the_pooled_one():
    method, z = built(b.SharedSpectral, mu=4), projections(10, 8)
    pooled, parts, total = method.objective(*z), [slice(0, 2), slice(2, 5), slice(5, 10)], 0
    ball = torch.stack([row * min(1, 2 / row.norm()) for row in torch.cat(z)])
    local = (ball @ ball.T).square().mean() - 2 * (ball[:10] * ball[10:]).sum(dim=1).mean()
    assert_same_loss(pooled, local, z)
    shares = [0.2, 0.3, 0.5]
    each = [method.correlation(torch.cat([view[rows] for view in z])).detach() for rows in parts]
    whole = sum(share * matrix for share, matrix in zip(shares, each, strict=True))
    for rows, share, own in zip(parts, shares, each, strict=True):
        method.alpha, method.others = torch.tensor(share), (whole - share * own) / (1 - share)
        total += share * method.objective(z[0][rows], z[1][rows])
    torch.testing.assert_close(*(torch.autograd.grad(loss, z) for loss in (total, local)))


def test_fedsc_at_alpha_one_is_local_training(data):
    cls = b.SharedSpectral
    assert identical(weights(data, cls, b.FedSC(1, 1)), weights(data, cls, EQUAL))
    assert not identical(weights(data, cls, b.FedSC()), weights(data, cls, EQUAL))


def test_fedscs_noise_is_secret_and_accounted(data):
    first, second = (run(data, b.SharedSpectral, b.FedSC(noise=20), cohort=2) for _ in range(2))
    assert (first.server_state["R"] - second.server_state["R"]).std() > 20
    epsilon = float(first.trainer.callback_metrics["privacy/correlation_epsilon"])
    least = fedssl.privacy.exact_gaussian_sigma(epsilon, 1e-5, sensitivity=4 * (2 * 3) ** 0.5)
    assert 0.85 < least / 20 <= 1


def test_fedsc_sends_the_mean_of_the_others_latest_matrices(data):
    visits = watched(algorithm := b.FedSC())
    module = run(data, b.SharedSpectral, algorithm, cohort=2, gradient_clip=0.01)
    matrices = module.server_state["R"]
    assert all(0 < matrix.trace() <= 4.001 for matrix in matrices)
    for visit in visits[-2:]:
        others = (matrices.sum(dim=0) - matrices[visit.client]) / 3
        torch.testing.assert_close(visit.model.others, others)
    assert [v.model.alpha.item() for v in visits[::2]] == pytest.approx([1, 0.6, 0.2])
    metrics, model = module.trainer.callback_metrics, sum(t.nbytes for t in module.weights.values())
    assert metrics["comm/bytes_up"] == 2 * (model + 8 * 8 * 4)
    # The model comes once to measure the matrix, and once to train.
    assert metrics["comm/bytes_down"] == 2 * (2 * model + 8 * 8 * 4 + 4)
    last = part(visits[-1].update.delta, "encoder")
    assert 0 < fedssl.federation.norm(last) <= 3 * 0.02 * 0.01


def test_fedca_contrasts_one_way_with_the_dictionary_and_aligns_on_public_images():
    method, batch = built(b.DictionaryCL, temperature=0.3, alignment=0.2), batch_of(4)
    images, targets = torch.randint(256, (4, 3, 16, 16), dtype=torch.uint8), torch.randn(4, 520)
    method.dictionary, method.public = F.normalize(torch.randn(5, 8)), (images, targets)
    z1, z2 = F.normalize(method.online()(batch.views.flatten(0, 1))).chunk(2)
    h, reference = method.encoder(images / 255), 0
    for row in range(4):
        logits = torch.stack([z1[row] @ key / 0.3 for key in [*z2, *method.dictionary]])
        gap = torch.cat([h[row], method.projector(h[row])]) - targets[row]
        reference += logits.logsumexp(0) - logits[row] + 0.2 * gap @ gap
    assert_same_loss(method.loss(batch), reference / 4, list(method.projector.parameters()), 1e-3)


def test_fedca_without_its_two_parts_is_averaging(public):
    bare = weights(public, b.DictionaryCL, b.FedCA(dictionary_size=0), alignment=0)
    assert identical(bare, weights(public, b.DictionaryCL, Average(), alignment=0))


def test_fedca_pools_running_means_and_sends_the_targets_once(public):
    visits = watched(algorithm := b.FedCA(dictionary_size=20, pretrain_steps=2))
    module = run(public, b.DictionaryCL, algorithm)
    for last, now in returns(visits):
        fresh = embed(now.model.online(), public.train.pixels[module.clients[now.client].rows])
        torch.testing.assert_close(now.update.extras["Z"], F.normalize(last.state["Z"] + fresh))
        sent = torch.cat([v.update.extras["Z"] for v in visits if v.round == last.round])
        assert (now.model.dictionary[:, None] == sent).all(dim=2).any(dim=1).tolist() == [True] * 20
        assert torch.equal(now.model.public[1], module.server_state["targets"])
    assert ["targets" in visit.received.extras for visit in visits] == [True] * 4 + [False] * 8


def test_fedmoco_without_its_two_parts_is_averaged_moco(data):
    bare = weights(data, b.MetadataMoCo, b.FedMoCo(eta=0, adaptive=False), queue_size=32)
    assert identical(bare, weights(data, b.MetadataMoCo, EQUAL, queue_size=32))


def test_fedmoco_weighs_clients_by_one_minus_their_similarity(data):
    visits = watched(algorithm := b.FedMoCo())
    module = run(data, b.MetadataMoCo, algorithm, rounds=1, queue_size=32, lr=0.3)
    shares = []
    for visit in visits:
        images = data.train.pixels[module.clients[visit.client].rows]
        models = module.model_with(visit.start), visit.model
        distances = [pdist(embed(model.encoder, images), "correlation") for model in models]
        shares.append(1 - spearmanr(*distances).statistic)
    name = "encoder.backbone.0.weight"
    expected = sum(s * v.end[name] for s, v in zip(shares, visits, strict=True)) / sum(shares)
    torch.testing.assert_close(module.weights[name], expected)
    assert max(shares) > 1.1 * min(shares)


def test_fedmoco_draws_negatives_like_the_other_clients_projections(data):
    visits = watched(algorithm := b.FedMoCo(warmup=0.5, eta=3, adaptive=False))
    module = run(data, b.MetadataMoCo, algorithm, rounds=2, queue_size=1000)
    assert all(visit.model.synthetic is None for visit in visits[:4])
    visit = visits[5]
    online = module.model_with(visit.received.weights).online()
    drawn = visit.model.negatives()[1000:].view(3, 1000, 8)
    for slot, other in enumerate([0, 2, 3]):
        z = F.normalize(embed(online, data.train.pixels[module.clients[other].rows]))
        y = 2 * (z.sqrt() - 1)
        torch.testing.assert_close(visit.received.extras["mean"][slot], y.mean(dim=0))
        torch.testing.assert_close(visit.received.extras["covariance"][slot], y.T.cov())
        torch.testing.assert_close(drawn[slot].mean(dim=0), z.mean(dim=0), atol=0.03, rtol=0)
    assert drawn.min() >= 0


def test_featarc_with_one_cluster_and_no_alignment_is_unweighted_simclr(data):
    bare = weights(data, b.AlignedSimCLR, b.FeatARC(clusters=1), alignment=0)
    torch.testing.assert_close(bare, weights(data, SimCLR, EQUAL), atol=1e-5, rtol=1e-4)


def test_featarc_aligns_features_with_the_frozen_encoder():
    method, batch = built(b.AlignedSimCLR, alignment=0.7), batch_of()
    views = batch.views.flatten(0, 1)
    frozen, names = method.encoder(views).detach(), set(method.state_dict())
    method.freeze_anchor()
    for parameter in method.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    reference = method.objective(*method.online()(views).chunk(2))
    reference = reference - 0.7 * F.cosine_similarity(method.encoder(views), frozen).mean()
    assert_same_loss(method.loss(batch), reference, list(method.parameters()), 1e-3)
    assert set(method.state_dict()) == names


def test_featarc_clients_join_the_closest_cluster_and_each_is_averaged_apart(data):
    visits = watched(algorithm := b.FeatARC(clusters=6))
    module = run(data, b.AlignedSimCLR, algorithm, lr=0.2)
    for last, now in returns(visits):
        images = data.train.pixels[module.clients[now.client].rows]
        own = embed(last.model.encoder, images)
        models = [module.model_with(unnest(c, now.received.extras)) for c in range(6)]
        cosines = [F.cosine_similarity(own, embed(m.encoder, images)).mean() for m in models]
        assert now.update.extras["cluster"] == np.argmax(cosines)
    for cluster, model in enumerate(algorithm.scored_models(module).values()):
        members = [v.end for v in visits[-4:] if v.update.extras["cluster"] == cluster]
        members = members or [unnest(cluster, visits[-1].received.extras)]
        mean = {name: sum(m[name] for m in members) / len(members) for name in members[0]}
        torch.testing.assert_close(state(model), mean)


@given(st.integers(3, 12), st.floats(0.1, 10))
def test_cka_follows_its_formula_and_ignores_scale_and_rotation(count, scale):
    a, other = projections(count)
    centring = torch.eye(count) - 1 / count
    first, second = (centring @ x @ x.T @ centring for x in (a, other))
    expected = (first * second).sum() / (first.norm() * second.norm())
    assert_same_loss(cka(a, other @ other.T), expected, [a], 1e-3)
    turned = scale * a @ torch.linalg.qr(torch.randn(6, 6)).Q
    assert cka(turned, a @ a.T).item() == pytest.approx(1, abs=1e-5)


def test_hetero_ssfl_without_its_term_is_training_alone(public):
    bare = run(public, b.KernelAlignedBYOL, b.HeteroSSFL(encoders=[]), mu=0)
    assert identical(bare.states.load(1), run(public, BYOL, b.Alone()).states.load(1))


def test_hetero_ssfl_aligns_different_encoders_with_their_mean_kernel(public):
    visits = watched(algorithm := b.HeteroSSFL())
    module = run(public, b.KernelAlignedBYOL, algorithm, rounds=2)
    features = [embed(visit.model.encoder, public.public.pixels) for visit in visits]
    assert [len(each.T) for each in features[:4]] == [512, 256] * 2
    centred = [each - each.mean(dim=0) for each in features[:4]]
    sizes = [len(client.rows) / len(public.train) for client in module.clients]
    kernel = sum(size * a @ a.T for size, a in zip(sizes, centred, strict=True))
    torch.testing.assert_close(visits[4].model.public[1], kernel, atol=1e-3, rtol=1e-4)
    assert module.trainer.callback_metrics["comm/bytes_up"] == sum(a.nbytes for a in features[4:])

    method, batch = visits[4].model, batch_of(len(kernel))
    term = 0.5 * (1 - cka(method.encoder(public.public.pixels / 255), kernel))
    parameters = list(method.encoder.parameters())
    assert_same_loss(method.loss(batch), BYOL.loss(method, batch) + term, parameters, 1e-3)


@given(st.integers(1, 40), st.integers(1, 8))
def test_sinkhorn_balances_rows_and_columns(points, clusters):
    assignments = sinkhorn(0.2 * torch.rand(points, clusters), iterations=500)
    assert assignments.sum(dim=1).tolist() == pytest.approx([1] * points, abs=1e-5)
    assert assignments.sum(dim=0).tolist() == pytest.approx(
        [points / clusters] * clusters, rel=0.01
    )


def test_balanced_kmeans_finds_planted_clusters():
    points = F.normalize(torch.eye(4).repeat(10, 1) + 0.05 * torch.randn(40, 4))
    centroids = balanced_kmeans(points, 4, passes=10)
    assert sorted(centroids.argmax(dim=1).tolist()) == [0, 1, 2, 3]
    assert centroids.amax(dim=1).min() > 0.99


@pytest.mark.parametrize("clusters", [1, 5])
def test_orchestras_loss_is_cluster_prediction_plus_rotation(clusters):
    method, batch = built(b.ClusterPrediction, clusters=clusters, head_norm="none"), batch_of()
    with torch.random.fork_rng():
        turns = torch.randint(4, (6,))
    turned = torch.stack(
        [view.rot90(k, (1, 2)) for view, k in zip(batch.views[0], turns, strict=True)]
    )
    reference = F.cross_entropy(method.rotation_head(method.online()(turned)), turns)
    if clusters > 1:
        target, online = (
            (F.normalize(network(view)) @ method.centroids.T / 0.1).softmax(dim=1)
            for network, view in zip([method.target, method.online()], batch.views, strict=True)
        )
        reference = reference - (target * online.log()).sum(dim=1).mean()
    assert_same_loss(method.loss(batch), reference, list(method.encoder.parameters()), 1e-3)


def test_orchestra_averages_the_target_and_fits_centroids_to_the_clients(data):
    def agreement(steps):
        visits = watched(algorithm := b.Orchestra(local_clusters=4, server_steps=steps))
        module = run(data, b.ClusterPrediction, algorithm, 2, clusters=4, target_momentum=0.9)
        assert identical(visits[-1].start, visits[-1].received.weights)
        assert not identical(part(visits[-1].start, "target"), part(visits[0].start, "target"))
        assert torch.equal(visits[-1].model.centroids, visits[-1].received.extras["centroids"])
        points = torch.cat([visit.update.extras["centroids"] for visit in visits[-4:]])
        cosines = points @ module.server_state["centroids"].T
        return F.cosine_similarity((cosines / 0.1).softmax(dim=1), sinkhorn(cosines)).mean()

    assert agreement(200) > max(agreement(0), 0.97)


def test_semifed_without_its_two_parts_is_supervised_averaging(few):
    bare = weights(
        few, b.Consistency, b.SemiFed(every=2, agreement=1.1, confidence=0), consistency=0
    )
    torch.testing.assert_close(bare, weights(few, Supervised, Average()), atol=1e-5, rtol=1e-4)


def test_the_consistency_term_is_a_kl_from_a_fixed_prediction():
    method = built(b.Consistency, labelled=True, consistency=0.7)
    batch = batch_of(4, labels=[1, -1, -1, 2])
    p, q = (method.label_head(method.encoder(view)).softmax(dim=1) for view in batch.views)
    reference = 0.7 * (p.detach() * (p.detach() / q).log()).sum(dim=1).mean()
    reference = reference - sum(each[[0, 3], [1, 2]].log().mean() for each in (p, q))
    assert_same_loss(method.loss(batch), reference, list(method.parameters()), 1e-3)


def test_semifed_labels_the_most_confident_images_on_which_enough_models_agree():
    first = torch.tensor(
        [[0.99, 0.99, 0.99], [0.1, 0.0, 0.05], [1, 1, 0.45], [0.6, 0.7, 0.8], [0.9, 0.9, 0.9]]
    ).T
    predictions, labels = torch.stack([first, 1 - first], dim=2), torch.tensor([1, -1, -1, -1, -1])
    assert b.SemiFed(confidence=0.8).elect(predictions, labels).tolist() == [1, 1, -1, -1, 0]
    assert b.SemiFed(agreement=2 / 3, confidence=0.8).elect(predictions, labels)[2] == 0
    assert b.SemiFed(confidence=0.8, most=1).elect(predictions, labels).tolist() == [
        1,
        1,
        -1,
        -1,
        -1,
    ]


def test_semifed_trains_on_its_pseudo_labels_for_good(few):
    module = run(few, b.Consistency, b.SemiFed(1, agreement=0, confidence=0, most=2), consistency=0)
    metrics = module.trainer.callback_metrics
    assert (metrics["train/images"], metrics["train/pseudo_labels"]) == (16 + 2 * 8, 3 * 8)


def test_cbafeds_thresholds_and_pseudo_labels():
    uniform = b.CBAFed().thresholds(torch.full((100,), 7.0))
    assert uniform["thresholds"].tolist() == pytest.approx([0.94] * 100)
    assert not uniform["is_tail"].any()
    skewed, shares = (
        b.CBAFed().thresholds(torch.tensor([90.0, 9, 1, 0])),
        np.array([0.36, 0.036, 0.004, 0]),
    )
    assert skewed["thresholds"].tolist() == pytest.approx(
        np.minimum(shares + 0.84 - shares.std(ddof=1), 0.95)
    )
    probabilities = torch.tensor(
        [[0.9, 0.1, 0, 0], [0.1, 0.9, 0, 0], [0.9, 0, 0.1, 0], [0.96, 0, 0.04, 0]]
    )
    assert pseudo_labels(probabilities, **skewed).tolist() == [-1, 1, 2, 0]


@pytest.mark.slow
def test_cbafed_with_all_labels_and_one_fit_is_supervised_until_the_server_blends(image_folder):
    data, algorithm = ImageData(str(image_folder), label_fraction=1), b.CBAFed(0, labelled_fits=1)
    first, fifth, sixth = (weights(data, Supervised, Average(), rounds) for rounds in (1, 5, 6))
    assert identical(weights(data, Supervised, algorithm, 5), fifth)
    blend = {name: (first[name] + sixth[name]) / 2 for name in first}
    torch.testing.assert_close(weights(data, Supervised, algorithm, 6), blend)


def test_cbafed_warms_up_on_labelled_clients_who_then_blend_their_fits(image_folder):
    ends = []

    class Spy(Supervised):
        def on_train_end(self):
            ends.append((self.progress.done, self.label_head.bias.detach().clone()))

    data = ImageData(str(image_folder), label_fraction=0.25, labels_by="client")
    visits = watched(
        algorithm := b.CBAFed(0.5, labelled_fits=6, threshold=2, max_threshold=2, tail=0)
    )
    module = run(data, Spy, algorithm, rounds=2)
    assert [round for round, _ in ends] == [0] + [1] * 6
    torch.testing.assert_close(module.method.label_head.bias, 0.8 * ends[1][1] + 0.2 * ends[6][1])
    assert sorted(v.update.weight for v in visits) == [0, 0, 0, (module.visible_labels >= 0).sum()]


def test_public_images_are_held_out_or_named_and_have_no_labels(public, data, image_folder):
    assert len(public.public) + len(public.train) == len(data.train)
    assert not (public.public.pixels[:, None] == public.train.pixels).flatten(2).all(dim=2).any()
    named = ImageData(str(image_folder), limit=30, public_source="demo")
    assert named.public.pixels.shape == (30, 3, 16, 16)
    assert not named.public.has_labels


@pytest.mark.parametrize("name", sorted({*FEDERATED} - {"fedu", "fedema"}))
def test_privacy_refuses_a_baseline_whose_server_needs_more_than_a_sum(name, shipped):
    (cls,) = [cls for cls in b.__all__ if cls.lower() == name.replace("_", "")]
    with pytest.raises(fedssl.UsageError, match=f"^--privacy cannot cover --algorithm {cls}, as"):
        shipped(name, "--privacy.noise_multiplier=1", "--method.head_norm=group")


@pytest.mark.parametrize("name", ["fedu", "fedema"])
def test_privacy_bounds_a_baseline_that_changes_only_the_clients(name, shipped):
    flags = "--privacy.noise_multiplier=0", "--privacy.clip=1e-3", "--clients_per_round=4"
    with pytest.raises(fedssl.UsageError, match="BatchNorm statistics"):
        shipped(name, *flags)
    module, first, _ = shipped(name, *flags, "--method.head_norm=group", "--lr=1")
    moved = fedssl.federation.norm(fedssl.federation.difference(state(module.method), first))
    assert 1e-4 < moved <= 2 * 1e-3
    assert module.trainer.callback_metrics["update/norm"] == pytest.approx(1e-3, rel=1e-3)


def test_privacy_refuses_pooled_training(tiny, refused):
    assert "--centralized has none" in refused(*tiny, "--centralized", "--privacy.epsilon=1")
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--algorithm=FedU", "--method BYOL"),
        ("--algorithm=FedCA --method=DictionaryCL", "--data.public_fraction"),
        ("--algorithm=FeatARC --method=AlignedSimCLR", "--server FedAvg"),
        (
            "--algorithm=FedSC --method=SharedSpectral --method.projection_dim=6500 "
            "--partition.clients=26",
            "GiB",
        ),
        ("--algorithm=HeteroSSFL --algorithm.encoders=[vgg]", "--algorithm.encoders"),
    ],
)
def test_other_unsupported_combinations_are_refused(flags, words, tiny, refused):
    assert words in refused(*tiny, *flags.split())


@pytest.fixture
def shipped(tiny):
    """Fits a baseline's config for two rounds. Gives it, its first weights and its metrics."""

    def fit(name, *flags):
        flags = [*tiny, f"--config={ROOT}/configs/baselines/{name}.yaml", "--lr=0.003", *flags]
        config = parse(read_arguments([*flags, *QUICK.get(name, "").split()]))
        parts = make_parts(config) | {"data": config.make("data")}
        module, rounds = config.make("federation", **parts), []
        first = state(module.method)
        note = LambdaCallback(on_train_epoch_end=lambda t, _: rounds.append({**t.callback_metrics}))
        trainer(2, callbacks=[note]).fit(module)
        return module, first, rounds

    return fit


def change_to_the_encoders(module, first):
    models = module.algorithm.scored_models(module).values()
    name = "encoder.backbone.0.weight"
    changes = [model.get_parameter(name).detach() for model in models]
    return torch.stack([w - first[name] for w in changes if w.shape == first[name].shape]).flatten()


@pytest.mark.parametrize("name", FEDERATED)
def test_under_dropout_just_the_clients_that_stay_train(name, shipped):
    module, _, rounds = shipped(name, "--dropout=0.5", "--clients_per_round=4")
    for done, metrics in enumerate(rounds):
        stay = [c for c in module.clients if stream(0, "dropout", done, c.id).random() >= 0.5]
        assert 0 < len(stay) < 4
        assert metrics["train/clients"] == len(stay)
        assert metrics["train/images"] == sum(len(client.rows) for client in stay)


@pytest.mark.slow
@pytest.mark.parametrize("name", FEDERATED)
def test_half_precision_moves_the_weights_as_full_precision_does(name, shipped):
    flags = ["--local_steps=1", "--batch_size=16"]
    half, full = (
        change_to_the_encoders(*shipped(name, f"--precision={precision}", *flags)[:2])
        for precision in ("bf16", "32")
    )
    assert 0 < (half - full).norm() < 0.4 * full.norm()


@pytest.mark.parametrize("name", FEDERATED)
def test_clients_of_two_images_train_on_both(name, shipped):
    module, first, rounds = shipped(name, "--data.limit=8", "--data.public_source=demo")
    assert [len(client.rows) for client in module.clients] == [2] * 4
    assert [metrics["train/images"] for metrics in rounds] == [4, 4]
    assert 0 < change_to_the_encoders(module, first).norm() < torch.inf
