import ast
import graphlib
import pickle
from dataclasses import dataclass, replace
from itertools import chain

import pytest
import torch
from helpers import ROOT, SMALL, fitted, state

import fedssl
from fedssl.exchange.query import HeadQuery
from fedssl.exchange.steps.base import UpdateStep
from fedssl.runtime.schedules import Progress


def test_the_federation_has_no_import_circle_even_for_types():
    imports = {}
    for path in chain(
        *(ROOT.glob(f"fedssl/{p}/**/*.py") for p in ("site", "exchange", "federation"))
    ):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        nodes = list(ast.walk(ast.parse(path.read_text())))
        imports[name] = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
        imports[name] |= {a.name for n in nodes if isinstance(n, ast.Import) for a in n.names}
        assert not any(node.level for node in nodes if isinstance(node, ast.ImportFrom))
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("fedssl.federation.round") < order.index("fedssl.federation.federation")


@dataclass
class Affine(UpdateStep):
    """Undone on a mean only if the server runs the steps in reverse."""

    factor: float
    shift: float

    def send(self, round):
        return {f"factor{self.factor}": torch.tensor(self.factor)}

    def at_client(self, update, site):
        factor = site.received.extras[f"factor{self.factor}"]
        return replace(update, delta={k: factor * t + self.shift for k, t in update.delta.items()})

    def at_server(self, total, round):
        delta = {k: (t - self.shift) / self.factor for k, t in total.delta.items()}
        return replace(total, delta=delta)


def test_steps_compose_and_the_server_undoes_them_in_reverse(data):
    class Stepped(fedssl.Average):
        def update_steps(self, method):
            return [Affine(2.0, 0.1), Affine(-3.0, 0.5), *super().update_steps(method)]

    plain, stepped = (
        state(fitted(data, rounds=1, algorithm=cls(), server=fedssl.FedAvg()))
        for cls in (fedssl.Average, Stepped)
    )
    torch.testing.assert_close(stepped, plain)


def asked(module, value_of, **flags):
    def answer(site):
        value = torch.tensor(value_of(site.client.id), dtype=torch.float64)
        return fedssl.Update(site.client.id, extras={"value": value})

    sites = module.sites_between_rounds(Progress(1, 1))
    question = HeadQuery("values", answer, **flags)
    return sites.sum(question, lambda _: fedssl.Message(), module.clients).delta["value"].item()


@pytest.mark.parametrize("is_secure", [False, True])
def test_a_question_gets_the_plain_sum_of_all_clients_in_double_precision(data, is_secure):
    module = fitted(data, rounds=1, dropout=1, clients_per_round=4, secure_aggregation=is_secure)
    assert asked(module, lambda client: client + 2**-30) == 6 + 2**-28
    with pytest.raises(fedssl.Diverged, match="not finite" if is_secure else "client 2 sent"):
        asked(module, lambda client: torch.nan if client == 2 else 1)


def test_privacy_admits_only_a_question_that_the_sites_noise(data):
    module = fitted(data, rounds=1, privacy=fedssl.Privacy(noise_multiplier=1))
    with pytest.raises(fedssl.UsageError, match="no budget for the question"):
        asked(module, float)
    assert asked(module, float, is_noised=True) == 6


def test_an_updates_length_leaves_out_batchnorms_statistics(data):
    method, alone = fedssl.SimCLR(**SMALL, norm="batch"), fedssl.IID(clients=1)
    options = {"partition": alone, "clients_per_round": 1, "server": fedssl.FedAvg()}
    before = state(fitted(data, method, rounds=1, dropout=1, **options).method)
    module = fitted(data, method, rounds=1, **options)
    moved = torch.cat([(p.detach() - before[k]).flatten() for k, p in method.named_parameters()])
    assert module.trainer.callback_metrics["update/norm"] == pytest.approx(
        moved.norm().item(), 1e-4
    )


def test_every_hook_gets_the_same_client_which_is_also_its_index(data):
    seen = {"send": [], "site": [], "update": [], "extras": []}

    class Noting(fedssl.Average):
        def send(self, round, client):
            seen["send"].append(client)
            return super().send(round, client)

        def upload(self, site):
            seen["site"].append(site.client)
            return fedssl.Update(site.client.id, site.change(), 1, {"one": torch.ones(())})

        def aggregate(self, round, uploads):
            mean = uploads.mean(lambda update: seen["update"].append(update.client) or update)
            seen["extras"] += uploads.extras
            return mean

    module = fitted(data, rounds=1, algorithm=Noting(), clients_per_round=3)
    cohort = seen["send"]
    assert len(cohort) == 3
    for clients in seen.values():
        assert sorted(map(id, clients)) == sorted(id(module.clients[client]) for client in cohort)
    indices = [client.id for client in cohort]
    assert set(map(type, indices)) == {int}
    assert [int(torch.arange(4)[client]) for client in cohort] == indices
    assert [f"{client}" for client in cohort] == list(map(str, indices))
    copied = pickle.loads(pickle.dumps(cohort[-1]))
    assert (copied, copied.rows.tolist()) == (indices[-1], cohort[-1].rows.tolist())
