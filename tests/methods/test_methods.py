import copy
import math

import oracles
import pytest
import torch
from helpers import METHODS, SMALL, batch_of, built, fitted, identical, state, trainer
from lightning.pytorch.callbacks import LambdaCallback
from oracles import assert_same_loss, contrast, exponential, projections, views_of

import fedssl
from fedssl import KernelInfoNCE, Pooled, SimCLR
from fedssl.runtime.schedules import Progress


@pytest.mark.parametrize("weight", [0, 0.3, 1])
@pytest.mark.parametrize("mixture", ["loss_sum", "kernel_sum", "concatenation"])
def test_kernel_mixtures_follow_their_formulas(mixture, weight):
    z = projections(5, width=8)
    views, first, gaussian = views_of(*z), exponential(0.5, 0.2), exponential(2, 0.7)
    if mixture == "kernel_sum":
        reference = contrast(
            views, lambda a, b: weight * first(a, b) + (1 - weight) * gaussian(a, b)
        )
    elif mixture == "loss_sum":
        reference = weight * contrast(views, first) + (1 - weight) * contrast(views, gaussian)
    else:
        reference = weight * contrast([view[:4] for view in views], first)
        reference += (1 - weight) * contrast([view[4:] for view in views], gaussian)
    method = KernelInfoNCE(0.2, 0.5, mixture, weight, gaussian_temperature=0.7)
    assert_same_loss(method.objective(*z), reference, z)


def test_objectives_use_their_own_settings():
    z = projections(5)
    for method, reference in [
        (SimCLR(0.3), contrast(views_of(*z), oracles.cosine(0.3))),
        (KernelInfoNCE(0.3, gamma=1.5), contrast(views_of(*z), exponential(1.5, 0.3))),
        (fedssl.SpectralCL(mu=4), oracles.spectral(*z, 4)),
    ]:
        assert_same_loss(method.objective(*z), reference, z)


def test_simsiam_predicts_the_other_view_without_moving_it():
    method, z = built(fedssl.SimSiam), projections(5, width=8)
    p1, p2 = method.predictor(torch.cat(z)).chunk(2)
    cosines = torch.cosine_similarity(p1, z[1].detach()) + torch.cosine_similarity(
        p2, z[0].detach()
    )
    assert_same_loss(method.objective(*z), -cosines.mean() / 2, z)


def test_concatenation_doubles_the_default_projection():
    assert KernelInfoNCE(mixture="concatenation").projection_dim == 256


@pytest.mark.parametrize("cls", METHODS)
def test_user_verification_adds_its_weight_times_both_cross_entropies(cls):
    method, batch = (
        built(cls, user_verification=0.7, user_temperature=0.5, user_vectors="learned"),
        batch_of(),
    )
    features = method.encoder(batch.views.flatten(0, 1))
    verifier, method.verifier = method.verifier, None
    reference, method.verifier = method.loss(batch), verifier
    for view in features.chunk(2):
        embeddings = method.verifier.head(view)
        logits = torch.cosine_similarity(embeddings[:, None], method.verifier.client_vectors, dim=2)
        reference = reference - 0.7 * (logits / 0.5).log_softmax(dim=1)[:, 2].mean()
    assert_same_loss(method.loss(batch), reference, list(method.encoder.parameters()))


def test_local_and_federated_variants_start_from_the_same_encoder():
    local, federated = built(SimCLR), built(SimCLR, user_verification=1)
    assert local.verifier is None
    assert identical(state(local.encoder), state(federated.encoder))


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw", "lars"])
def test_training_leaves_other_clients_vectors_alone_even_with_weight_decay(optimizer):
    method = built(
        SimCLR,
        user_verification=1,
        user_vectors="learned",
        optimizer=optimizer,
        weight_decay=0.1,
        momentum=0.9,
    )
    before = method.verifier.client_vectors.detach().clone()
    trainer(2).fit(method, torch.utils.data.DataLoader([batch_of()], batch_size=None))
    moved = (method.verifier.client_vectors != before).any(dim=1)
    assert moved.tolist() == [False, False, True, False, False]


@pytest.mark.slow
@pytest.mark.parametrize("cls", METHODS)
def test_each_method_lowers_its_loss_on_pooled_data_under_a_plain_trainer(cls, data):
    history = []
    watch = LambdaCallback(
        on_train_epoch_end=lambda t, _: history.append(t.callback_metrics["train/loss"].item())
    )
    method = cls(**SMALL, optimizer="adam", lr=1e-3)
    gentle = fedssl.Views(crop_min=0.8, jitter=0, grey=0)
    trainer(8, callbacks=[watch]).fit(method, Pooled(data, batch_size=16, views=gentle))
    assert history[-1] < history[0] - 0.1


def test_a_method_without_data_says_how_to_build_it():
    with pytest.raises(fedssl.UsageError, match="Pooled"):
        trainer(1).fit(SimCLR(), range(1))


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5] * 4),
        ("linear", [0.5, 0.4, 0.3, 0.2]),
        ("cosine", [0.5, 0.425, 0.275, 0.2]),
    ],
)
@pytest.mark.parametrize("pooled", [False, True])
def test_the_loss_sees_the_scheduled_temperature(data, schedule, expected, pooled):
    seen = {}

    class Watched(SimCLR):
        def objective(self, z1, z2):
            seen[self.progress.done] = self.temperature.item()
            return super().objective(z1, z2)

    method = Watched(0.5, schedule, 0.2, **SMALL)
    if pooled:
        trainer(4).fit(method, Pooled(data))
    else:
        fitted(data, method, rounds=4)
    assert list(seen.values()) == pytest.approx(expected)
    assert method.temperature.item() == pytest.approx(expected[-1])


def test_a_learned_temperature_has_the_true_gradient_and_a_floor():
    method, z = SimCLR(0.3, "learned"), projections(5)
    method.start_round(Progress(3, 10))
    assert method.temperature.item() == pytest.approx(0.3)
    reference = contrast(views_of(*z), oracles.cosine(0.01 + 0.29 * method.tau.log_scale.exp()))
    assert_same_loss(method.objective(*z), reference, [method.tau.log_scale])
    method.tau.log_scale.data.fill_(-100)
    assert method.temperature.item() == pytest.approx(0.01)


def test_a_learned_temperature_reaches_the_global_model(data):
    method = fitted(data, SimCLR(0.3, "learned", **SMALL), server=fedssl.FedAvg()).method
    assert abs(method.temperature.item() - 0.3) > 1e-5


@pytest.mark.parametrize("pooled", [False, True])
def test_the_learning_rate_warms_up_and_decays_over_rounds(data, pooled):
    seen = {}

    class Watched(SimCLR):
        def on_before_optimizer_step(self, optimizer):
            seen.setdefault(self.progress.done, set()).update(
                g["lr"] for g in optimizer.param_groups
            )

    method = Watched(**SMALL, lr=0.2, schedule="cosine", warmup=2)
    if pooled:
        trainer(6).fit(method, Pooled(data, batch_size=32))
    else:
        fitted(data, method, rounds=6)
    expected = [0.1, 0.2, *(0.1 * (1 + math.cos(math.pi * done / 4)) for done in range(4))]
    assert [rate for (rate,) in seen.values()] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "plain"), [("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW)]
)
def test_adam_takes_the_steps_of_a_plain_loop_whatever_the_gradients_layout(name, plain):
    method, batch = built(SimCLR, optimizer=name, lr=1e-3).double(), batch_of()
    twin = copy.deepcopy(method)
    optimizer = plain(twin.parameters(), lr=1e-3, weight_decay=0)
    for _ in range(3):
        optimizer.zero_grad()
        twin.loss(batch).backward()
        optimizer.step()

    def lay_out_anew(*_):
        for weight in method.parameters():
            weight.grad = weight.grad.contiguous()

    fitter = trainer(3, callbacks=[LambdaCallback(on_after_backward=lay_out_anew)])
    fitter.fit(method, torch.utils.data.DataLoader([batch], batch_size=None))
    torch.testing.assert_close(method.state_dict(), twin.state_dict(), atol=1e-6, rtol=0)
