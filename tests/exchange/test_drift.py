"""Client drift on quadratics a/2 (w - c)^2, whose fixed points are known."""

import pytest
import torch
from helpers import SMALL, federation, fitted, identical, rows, saved_weights, state, trainer

import fedssl
from fedssl import Average, FedAdam, FedAvg, FedAvgM, FedProx, Scaffold

pytestmark = pytest.mark.usefixtures("unmeasured")

CURVATURES, CENTRES = torch.tensor([1.0, 4.0]), torch.tensor([0.0, 1.0])
OPTIMUM = 0.8


class Quadratic(fedssl.Method):
    def build(self, spec):
        self.encoder, self.w = torch.nn.Identity(), torch.nn.Parameter(torch.zeros(()))

    def loss(self, batch):
        return CURVATURES[batch.client % 2] / 2 * (self.w - CENTRES[batch.client % 2]) ** 2


def solved(data, algorithm, server=None, rounds=15, steps=10, clients=2, **options):
    plain = fedssl.Views(jitter=0, grey=0)
    options |= {"partition": fedssl.IID(clients=clients), "views": plain, "local_steps": steps}
    return fitted(
        data, Quadratic(lr=0.1), rounds, algorithm=algorithm, server=server or FedAvg(), **options
    )


@pytest.mark.parametrize(("steps", "rounds", "fixed_point"), [(1, 45, OPTIMUM), (10, 15, 0.60413)])
def test_averaging_drifts_with_more_local_steps(data, steps, rounds, fixed_point):
    module = solved(data, Average(weighting="equal"), rounds=rounds, steps=steps)
    assert module.method.w.item() == pytest.approx(fixed_point, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("server", [FedAvg(), FedAvgM(momentum=0.2)], ids=type)
def test_fedprox_reaches_its_own_fixed_point(data, server):
    # A client moves from w towards (a c + mu w) / (a + mu), at the rate 1 - lr (a + mu).
    pulls = (1 - (1 - 0.1 * (CURVATURES + 3)) ** 10) * CURVATURES / (CURVATURES + 3)
    module = solved(data, FedProx(3, weighting="equal"), server, rounds=25)
    assert module.method.w.item() == pytest.approx(float(pulls @ CENTRES / pulls.sum()), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("server", "rounds", "tolerance"),
    [(FedAvg(), 20, 1e-4), (FedAvgM(momentum=0.2), 20, 1e-4), (FedAdam(0.2, 0.5), 60, 1e-3)],
)
def test_scaffold_reaches_the_optimum_under_any_server(data, server, rounds, tolerance):
    module = solved(data, Scaffold(), server, rounds)
    assert module.method.w.item() == pytest.approx(OPTIMUM, abs=tolerance)


def test_the_servers_control_is_the_mean_of_all_clients_whoever_came(data):
    module = solved(data, Scaffold(), rounds=5, clients=6, clients_per_round=3, dropout=0.3)
    controls = [
        module.simulator.stored_state(client).algorithm.get("w", 0.0) for client in module.clients
    ]
    assert module.server_state["w"] == pytest.approx(float(sum(controls)) / 6, abs=1e-6)
    assert module.server_state["w"] != 0


def test_their_limits_are_plain_averaging(data):
    def weights(algorithm, rounds, precision="32"):
        return state(fitted(data, rounds=rounds, algorithm=algorithm, precision=precision))

    assert identical(weights(FedProx(0), 2), weights(Average(), 2))
    assert identical(weights(Scaffold(), 1), weights(Average(weighting="equal"), 1))
    assert not identical(weights(Scaffold(), 2), weights(Average(weighting="equal"), 2))


def test_a_correction_is_not_scaled_with_the_fp16_loss(data):
    full, half = (solved(data, FedProx(3), rounds=2, precision=p).method.w for p in ("32", "16"))
    assert half.item() == pytest.approx(full.item(), abs=1e-6)


def test_scaffold_refuses_a_client_optimiser_that_it_cannot_read(tiny, refused):
    assert "--momentum 0" in refused(*tiny, "--algorithm=Scaffold", "--momentum=0.9")


@pytest.mark.slow
def test_clients_drop_out_at_the_given_chance(data):
    module = federation(data, Quadratic(), clients_per_round=4, dropout=0.3, local_steps=1)
    counts = []
    watch = fedssl.callbacks.Measure()
    watch.measure = lambda s: (
        counts.append(module.trainer.callback_metrics.get("train/clients")) or {}
    )
    trainer(100, callbacks=[watch]).fit(module)
    assert sum(counts[1:]) / 400 == pytest.approx(0.7, abs=0.06)


def test_a_round_with_no_update_moves_nothing_despite_momentum(data):
    class Absent(Average):
        def run_round(self, round):
            round.cohort = round.cohort if round.progress.done == 0 else []
            return super().run_round(round)

    one, three = (fitted(data, fedssl.SimCLR(**SMALL), n, algorithm=Absent()) for n in (1, 3))
    assert identical(state(one), state(three))


def test_a_run_in_which_all_drop_out_still_saves_every_round(train):
    short, run = train("--dropout=1", "--rounds=1", out="short"), train("--dropout=1")
    assert identical(saved_weights(run), saved_weights(short))
    assert [row.get("train/clients") for row in rows(run)] == [None, 0, 0]


def test_batch_norms_statistics_count_in_neither_the_updates_length_nor_its_drift(data):
    module = federation(
        data,
        fedssl.SimCLR(**SMALL, norm="batch", lr=1e-3),
        server=FedAvg(),
        clients_per_round=1,
        local_steps=2,
    )
    before = state(module.method)
    trainer(1).fit(module)
    squares = {k: (t - before[k]).square().sum() for k, t in state(module.method).items()}
    trained = sum(squares[name] for name, _ in module.method.named_parameters())
    assert sum(square for name, square in squares.items() if "running" in name) > 100 * trained
    metrics = module.trainer.callback_metrics
    assert metrics["update/norm"].item() == pytest.approx(trained.sqrt().item(), rel=1e-3)
    assert metrics["drift/mean"] < 1e-2 * metrics["update/norm"]
