import copy
import shutil
from pathlib import Path

import pytest
import torch
from helpers import SMALL, federation, fitted, identical, saved_weights, state, trainer
from lightly.loss import NegativeCosineSimilarity
from lightning.pytorch.callbacks import ModelCheckpoint
from oracles import assert_same_loss
from safetensors.torch import load_file

import fedssl
from fedssl import BYOL, Batch, DataSpec
from fedssl.callbacks import saver
from fedssl.cli import main
from fedssl.runtime.products import quick_products

pytestmark = pytest.mark.usefixtures("unmeasured")


def client_states(run):
    return {path.name: load_file(path) for path in Path(run, "clients").iterdir()}


def test_byols_loss_matches_lightly():
    method, rows = BYOL(**SMALL), torch.arange(6)
    method.build(DataSpec(16))
    for parameter in method.target.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    views = torch.rand(2, 6, 3, 16, 16)
    p1, p2 = method.predictor(method.projector(method.encoder(views.flatten(0, 1)))).chunk(2)
    t1, t2 = method.target(views.flatten(0, 1)).chunk(2)
    cosine = NegativeCosineSimilarity()
    reference = (2 + 2 * cosine(p1, t2)) + (2 + 2 * cosine(p2, t1))
    trained = [p for p in method.parameters() if p.requires_grad]
    assert_same_loss(method.loss(Batch(views, rows, rows, rows[0])), reference, trained)


@quick_products()  # so that the loop rounds as a round does
def test_federated_byol_equals_a_loop_that_keeps_every_target_in_memory(data):
    steps = []

    class Spy(BYOL):
        def loss(self, batch):
            steps.append((self.progress.done, int(batch.client), batch))
            return super().loss(batch)

    method = Spy(0.75, **SMALL, lr=0.01)
    equal = fedssl.Average(weighting="equal")
    module = federation(data, method, server=fedssl.FedAvg(), algorithm=equal)
    reference, targets = copy.deepcopy(method), {}
    steps.clear()  # of the trial on a made-up batch
    trainer(4).fit(module)
    visits = list(dict.fromkeys(step[:2] for step in steps))
    assert len({client for _, client in visits}) < len(visits), "some client must return"
    assert {client for _, client in visits} > {client for _, client in visits[:2]}, "or come late"

    for round in range(4):
        trained = []
        for client in [client for done, client in visits if done == round]:
            local = copy.deepcopy(reference)
            local.target = targets.setdefault(client, copy.deepcopy(reference.online()))
            optimizer = torch.optim.SGD(local.parameters(), 0.01)
            for batch in [step[2] for step in steps if step[:2] == (round, client)]:
                optimizer.zero_grad()
                BYOL.loss(local, batch).backward()
                optimizer.step()
                for slow, fast in zip(
                    local.target.parameters(), local.online().parameters(), strict=True
                ):
                    slow.data = 0.75 * slow.data + 0.25 * fast.data
            trained.append(local.state_dict())
        for name, tensor in reference.state_dict().items():
            if not name.startswith("target"):
                # In this order the rounding is the same, so no ReLU can tip the other way.
                first, second = (weights[name] - tensor for weights in trained)
                tensor.add_(
                    (first + second) / 2 if tensor.is_floating_point() else max(first, second)
                )
    close = {"atol": 0, "rtol": 0}
    torch.testing.assert_close(state(method), state(reference), **close)
    for client, target in targets.items():
        expected = {f"target.{name}": tensor for name, tensor in state(target).items()}
        torch.testing.assert_close(module.states.load(client), expected, **close)


def test_local_state_never_passes_between_clients_or_to_the_server(data):
    class Counting(fedssl.SimCLR):
        client_local = ("steps", "bias")

        def build(self, spec):
            super().build(spec)
            self.register_buffer("steps", torch.zeros(spec.clients))
            self.bias = torch.nn.Parameter(torch.zeros(8))

        def loss(self, batch):
            self.steps = self.steps + (torch.arange(4) == batch.client)  # rebinds the buffer
            return super().loss(batch) + self.bias.sum()

    module = fitted(data, Counting(**SMALL), rounds=3, clients_per_round=4, local_steps=2)
    for client in range(4):
        assert torch.equal(module.states.load(client)["steps"], 6 * torch.eye(4)[client])
        torch.testing.assert_close(module.states.load(client)["bias"], torch.full((8,), -0.6))
    assert not module.method.steps.any()
    assert not module.method.bias.any()


def test_a_misspelt_local_name_is_refused(data):
    class Misspelt(BYOL):
        client_local = ("traget",)

    with pytest.raises(fedssl.UsageError, match="traget"):
        fitted(data, Misspelt(**SMALL))


def test_any_stock_checkpoint_holds_the_states_itself(data, tmp_path):
    whole, resumed = (federation(data, BYOL(**SMALL)) for _ in range(2))
    keep_all = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    trainer(5, callbacks=[keep_all], enable_checkpointing=True).fit(whole)
    trainer(5).fit(resumed, ckpt_path=tmp_path / "epoch=1.ckpt", weights_only=True)
    assert identical(state(resumed), state(whole))


def test_a_new_run_leaves_another_runs_states_alone(data):
    fitted(data, BYOL(**SMALL), client_folder="states")
    with pytest.raises(fedssl.UsageError, match="another run"):
        fitted(data, BYOL(**SMALL), client_folder="states")


@pytest.mark.slow
@pytest.mark.parametrize("others", [[], ["--callbacks+=ModelCheckpoint"]])
def test_states_stay_in_step_with_the_checkpoint_through_a_crash(train, monkeypatch, others):
    flags = ["--method=BYOL", "--rounds=8", "--clients_per_round=3", *others]
    whole = train(*flags, out="whole")
    assert len(client_states(whole)) == 4
    train(*flags, "--stop_after=2")

    def crash_late(self, trainer, module):
        assert len(client_states("run")) <= 2 * 4
        if trainer.current_epoch == 5:
            raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(saver.Saver, "on_train_epoch_end", crash_late)
        assert main(["train", "--resume=run"]) == 1
    assert main(["train", "--resume=run"]) == 0
    assert identical(saved_weights("run"), saved_weights(whole))
    torch.testing.assert_close(client_states("run"), client_states(whole), atol=0, rtol=0)


def test_missing_states_are_named(train, refused):
    shutil.rmtree(train("--method=BYOL", "--stop_after=1") / "clients")
    assert "clients/client" in refused("--resume=run")
