"""User verification against the fresh means of a round's clients."""

import pytest
import torch
import torch.nn.functional as F
from helpers import SMALL, batch_of, built, federation, fitted, identical, state, watched
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_same_loss, projections

import fedssl
from fedssl import Average, SimCLR, Views
from fedssl.losses.verification import cohort_verification
from fedssl.run.roles import ROLES

COHORT = {"user_verification": 0.7, "user_vectors": "cohort", "user_temperature": 0.3}
PLAIN = Views(crop_min=1, flip=0, jitter=0, grey=0)


@given(st.lists(st.booleans(), min_size=1, max_size=6))
def test_the_loss_names_the_first_mean_among_those_present(others):
    embeddings, means = projections(7)[0], projections(len(others) + 1, seed=1)[0].detach()
    present = torch.tensor([True, *others])
    logits = F.cosine_similarity(embeddings[:, None], means[present], dim=2) / 0.3
    verdict = cohort_verification(embeddings, means * present[:, None], 0.3)
    assert_same_loss(verdict.loss, (logits.logsumexp(1) - logits[:, 0]).mean(), [embeddings])
    assert verdict.metrics["accuracy"] == pytest.approx((logits.argmax(1) == 0).sum() / 7)
    assert verdict.metrics["chance"] == pytest.approx(1 / present.sum())


def test_a_client_without_a_mean_has_nothing_to_verify():
    embeddings, means = projections(4)[0], torch.randn(3, 6) * torch.tensor([[0], [1], [1]])
    assert_same_loss(
        cohort_verification(embeddings, means, 1).loss, 0 * embeddings.sum(), [embeddings]
    )


@pytest.mark.parametrize("name", ROLES["method"].built_in)
def test_every_method_gains_the_term(name):
    encoder = "tiny_vit" if name == "MAE" else "tiny_cnn"
    method = built(ROLES["method"].built_in[name], labelled=True, encoder=encoder, **COHORT)
    batch, calls, losses, means = batch_of(), [], [], torch.randn(3, 128)
    method.verifier.head.register_forward_hook(lambda *call: calls.append(call[2]))
    for sent in (None, means):
        before = state(method)
        method.verifier.meet(sent)
        with torch.random.fork_rng():
            losses.append(method.loss(batch).item())
        method.load_state_dict(before)
    logits = F.cosine_similarity(calls[-1][:, None], means, dim=2) / 0.3
    term = 0.7 * -logits.log_softmax(dim=1)[:, 0].sum().item() / len(batch)
    assert losses[1] - losses[0] == pytest.approx(term, rel=1e-3)


@pytest.mark.parametrize("dropout", [0, 0.4])
def test_each_client_gets_its_cohorts_means_under_that_rounds_model(data, dropout):
    visits = watched(algorithm := Average())
    options = {"algorithm": algorithm, "views": PLAIN, "clients_per_round": 3, "dropout": dropout}
    module = fitted(data, SimCLR(**SMALL, **COHORT), **options)
    for visit in visits:
        model = module.model_with(visit.received.weights)
        cohort = [other.client for other in visits if other.round == visit.round]
        place = cohort.index(visit.client)
        expected = [
            F.normalize(model.verifier.head(model(data.train.pixels[rows] / 255))).mean(dim=0)
            for rows in (module.clients[c].rows for c in cohort[place:] + cohort[:place])
        ]
        means = visit.model.verifier.means
        torch.testing.assert_close(means[means.any(dim=1)], torch.stack(expected))
        assert (len(means), visit.received.extras) == (3, {})
    assert (len(visits) < 6) == (dropout > 0)


def test_the_means_are_counted_as_traffic_and_no_vector_is_kept(data):
    module = fitted(data, SimCLR(**SMALL, **COHORT), rounds=1, clients_per_round=3)
    metrics, model = module.trainer.callback_metrics, sum(t.nbytes for t in module.weights.values())
    assert metrics["comm/bytes_up"] == 3 * (model + 128 * 4)
    assert metrics["comm/bytes_down"] == 3 * (model + 3 * 128 * 4)
    assert metrics["verification/chance"] == pytest.approx(1 / 3)
    assert identical(*(state(built(SimCLR, clients, **COHORT)) for clients in (4, 400)))


def test_the_head_learns_to_tell_skewed_clients_apart(data):
    options = {"partition": fedssl.KClasses(clients=3, classes=1), "clients_per_round": 3}
    options |= {"views": PLAIN, "local_steps": 1}
    module = fitted(data, SimCLR(**SMALL, **COHORT), rounds=10, **options)
    assert module.trainer.callback_metrics["verification/accuracy"] > 0.9


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"privacy": fedssl.Privacy(noise_multiplier=1)}, "--privacy cannot cover --method.user_v"),
        ({"algorithm": fedssl.baselines.Alone()}, "each has its own"),
        ({"clients_per_round": 1}, "--clients_per_round"),
    ],
)
def test_what_cannot_swap_means_is_refused(data, options, words):
    with pytest.raises(fedssl.UsageError, match=words):
        federation(data, SimCLR(**SMALL, **COHORT), **options)
