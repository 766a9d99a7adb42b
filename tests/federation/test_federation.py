import copy
import gc
import random
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import METHODS, SMALL, federation, fitted, identical, state, trainer
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint

import fedssl
from fedssl import IID, FedAdam, FedAvg, SimCLR
from fedssl.data import Assignment
from fedssl.federation import Update
from fedssl.runtime.schedules import Progress


class Unequal(fedssl.Partition):
    def assign(self, labels, rng):
        return Assignment(np.split(np.arange(len(labels)), [5, 25]))


def spy(**options):
    """A method, and the list to which its working copy adds each step."""
    steps = []

    class Spy(SimCLR):
        def loss(self, batch):
            if torch.is_grad_enabled():  # and so not the trial on a made-up batch
                steps.append((self.progress.done, int(batch.client), batch, self.training))
            return super().loss(batch)

    return Spy(**SMALL | options), steps


@pytest.mark.parametrize("norm", ["group", "batch"])
def test_rounds_equal_a_textbook_loop_over_unequal_clients(data, norm):
    method, steps = spy(
        norm=norm, user_verification=1, user_vectors="learned", momentum=0.9, lr=0.02
    )
    module = federation(
        data, method, partition=Unequal(clients=3), clients_per_round=3, server=FedAvg()
    )
    reference = copy.deepcopy(method)
    trainer(2).fit(module)
    for round in range(2):
        trained = []
        for client in range(3):
            local = copy.deepcopy(reference)
            optimizer = torch.optim.SGD(local.parameters(), 0.02, 0.9)
            for batch in [step[2] for step in steps if step[:2] == (round, client)]:
                optimizer.zero_grad()
                SimCLR.loss(local, batch).backward()
                optimizer.step()
            trained.append(local.state_dict())
        for name, tensor in reference.state_dict().items():
            values = [weights[name] for weights in trained]
            mean = (5 * values[0] + 20 * values[1] + 40 * values[2]) / 65
            tensor.copy_(mean if tensor.is_floating_point() else max(values))
    torch.testing.assert_close(state(method), state(reference), atol=2e-5, rtol=1e-4)


def test_server_momentum_never_touches_batch_norm_statistics(data):
    def statistics(server, rounds):
        method = fitted(data, SimCLR(**SMALL, norm="batch"), rounds, server=server).method
        return dict(method.encoder.named_buffers())

    assert identical(statistics(FedAdam(lr=1), 1), statistics(FedAvg(), 1))
    buffers = statistics(FedAdam(lr=1), 3)
    assert all((value > 0).all() for name, value in buffers.items() if name.endswith("var"))
    assert buffers["backbone.1.num_batches_tracked"].dtype == torch.int64


def test_each_client_takes_exactly_its_steps_on_its_own_images_in_train_mode(data):
    method, steps = spy()
    module = federation(data, method.eval(), local_steps=3)
    trainer(3, callbacks=[fedssl.callbacks.LinearProbe()]).fit(module)
    assert list(Counter(step[:2] for step in steps).values()) == [3] * 6
    for _, client, batch, training in steps:
        assert training
        assert set(batch.indices.tolist()) <= set(module.clients[client].rows)
        assert (batch.labels == -1).all()


def test_a_client_smaller_than_a_batch_takes_one_smaller_step(data):
    method, steps = spy()
    fitted(data, method, rounds=1, batch_size=64, local_epochs=2, partition=IID(clients=13))
    assert [len(step[2]) for step in steps] == [5] * 4


def test_cohorts_are_uniform_and_without_repeats(data):
    module = federation(data, partition=IID(clients=10), clients_per_round=3)
    cohorts = [[c.id for c in module.sample(Progress(done, 2000))] for done in range(2000)]
    assert all(len(set(cohort)) == 3 for cohort in cohorts)
    assert np.bincount(np.ravel(cohorts)) / 2000 == pytest.approx([0.3] * 10, abs=0.035)


class Noisy(SimCLR):
    def objective(self, z1, z2):
        noise = torch.randn_like(z1) * random.random() * np.random.rand()
        return super().objective(z1 + noise, z2)


def test_the_seed_alone_fixes_the_weights(data):
    first, again, other = (state(fitted(data, Noisy(**SMALL), seed=s)) for s in (1, 1, 2))
    assert identical(first, again)
    assert not identical(first, other)


def test_a_clients_update_does_not_depend_on_who_trained_before_it(data):
    def updates(order):
        found = {}

        class Keep(fedssl.Average):
            def upload(self, site):
                found[site.client.id] = super().upload(site)
                return found[site.client.id]

        method = Noisy(**SMALL, norm="batch", optimizer="adam", lr=0.01)
        module = federation(data, method, algorithm=Keep())
        module.sample = lambda progress: [module.clients[client] for client in order]
        trainer(1).fit(module)
        return found

    assert identical(updates([0, 1, 2])[2].delta, updates([2, 3])[2].delta)


@pytest.mark.slow
def test_trainers_optimisers_and_updates_do_not_pile_up(data):
    def census(*_):
        gc.collect()
        kinds = (Trainer, torch.optim.Optimizer, torch.Tensor, Update)
        counts.append(sum(issubclass(type(item), kinds) for item in gc.get_objects()))

    counts = []
    fitted(data, rounds=6, callbacks=[LambdaCallback(on_train_epoch_end=census)])
    assert counts[-1] <= counts[1]


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_non_finite_update_never_reaches_the_global_model(data, poison):
    class Poisoned(SimCLR):
        def loss(self, batch):
            return super().loss(batch) * (
                poison if (self.progress.done, batch.client) == (1, 2) else 1
            )

    module = federation(data, Poisoned(**SMALL), clients_per_round=4)
    with pytest.raises(fedssl.Diverged, match="round 2: client 2 "):
        trainer(3).fit(module)
    assert identical(state(module), state(fitted(data, rounds=1, clients_per_round=4)))


@pytest.mark.slow
@pytest.mark.parametrize("cls", [cls for cls in METHODS if cls is not fedssl.BYOL])
@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16-mixed", torch.bfloat16), ("16-mixed", torch.float16)]
)
def test_networks_run_in_half_precision_and_the_objective_in_full(data, cls, precision, dtype):
    seen = set()

    class Watched(cls):
        def build(self, spec):
            super().build(spec)
            self.projector.layers[0].register_forward_hook(
                lambda *args: seen.add(("head", args[2].dtype))
            )

        def objective(self, z1, z2):
            seen.add(("objective", (z1 @ z2.T).dtype))
            return super().objective(z1, z2)

    cold = {"temperature": 0.01} if issubclass(cls, SimCLR) else {}
    method = Watched(**SMALL, **cold, user_verification=1, user_vectors="learned")
    module = federation(data, method, precision=precision, local_steps=5)
    before = state(module)
    seen.clear()  # of the trial on a made-up batch
    trainer(2).fit(module)
    assert seen == {("head", dtype), ("objective", torch.float32)}
    assert all(p.dtype == torch.float32 and p.isfinite().all() for p in module.parameters())
    assert not torch.equal(
        module.method.encoder.backbone[0].weight, before["method.encoder.backbone.0.weight"]
    )


def test_half_precision_on_the_outer_trainer_is_refused(data):
    with pytest.raises(fedssl.UsageError, match="precision"):
        trainer(1, precision="bf16-mixed").fit(federation(data))


def test_frozen_and_tied_parameters_are_handled(data):
    class Odd(SimCLR):
        def build(self, spec):
            super().build(spec)
            self.encoder.backbone[:2].requires_grad_(False)
            self.same_projector = self.projector

    class Frozen(Odd):
        def build(self, spec):
            super().build(spec)
            del self.same_projector

    untrained = federation(data).method.encoder.backbone[0].weight
    tied, plain = (fitted(data, cls(**SMALL), server=FedAvg()).method for cls in (Odd, Frozen))
    assert torch.equal(tied.encoder.backbone[0].weight, untrained)
    assert identical(state(tied.projector), state(plain.projector))


def test_what_clients_log_is_averaged_by_their_size(data):
    class Logging(SimCLR):
        def loss(self, batch):
            self.log("mine/logged", batch.client.float())
            self.track("mine/tracked", torch.tensor(float(len(batch))))
            return super().loss(batch)

    module = fitted(data, Logging(**SMALL), partition=Unequal(clients=3), clients_per_round=3)
    metrics = module.trainer.callback_metrics
    assert metrics["mine/logged"] == pytest.approx((20 + 2 * 40) / 65)
    assert metrics["mine/tracked"] == pytest.approx((5 * 5 + 7 * 8 * 8 + 4 * 4) / 65)
    assert metrics["train/images"] == 65


def test_stock_checkpointing_and_early_stopping_work_on_rounds(data, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole = federation(data)
    trainer(4, callbacks=[saver], enable_checkpointing=True).fit(whole)
    resumed = federation(data)
    trainer(4).fit(resumed, ckpt_path=tmp_path / "epoch=1.ckpt", weights_only=True)
    assert identical(state(resumed), state(whole))

    stopper = EarlyStopping("probe/val_accuracy", mode="max", min_delta=1, patience=2)
    stopped = fitted(data, rounds=9, callbacks=[fedssl.callbacks.LinearProbe(), stopper])
    assert stopped.trainer.current_epoch == 3


@pytest.mark.parametrize("budget", [{"local_epochs": 7}, {"local_steps": 3}])
def test_pooled_training_can_match_a_federations_images(data, budget):
    (method, federated), (alone, pooled) = spy(), spy()
    module = fitted(data, method, partition=IID(clients=5), **budget)
    trainer(2).fit(alone, fedssl.Pooled.matching(module))
    assert sum(len(step[2]) for step in pooled) == sum(len(step[2]) for step in federated)
    assert all(len(step[2].indices.unique()) == len(step[2]) for step in pooled)
    assert not torch.equal(pooled[0][2].indices, pooled[len(pooled) // 2][2].indices)


def test_the_trainers_gradient_clip_is_refused_with_the_way_that_works(data):
    with pytest.raises(fedssl.UsageError, match="--gradient_clip"):
        trainer(1, gradient_clip_val=1.0).fit(federation(data))


def test_a_checkpoint_keeps_the_first_weights_of_a_module_of_the_users_own(data):
    def made():
        module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 8))
        return federation(data, SimCLR(**SMALL | {"encoder": module}), local_steps=1)

    begun, resumed = made(), made()
    assert not identical(resumed.start, begun.start)
    (first := trainer(1)).fit(begun)
    first.save_checkpoint("first.ckpt")
    trainer(2).fit(resumed, ckpt_path="first.ckpt")
    assert identical(resumed.start, begun.start)
