import re

import pytest
from helpers import rows

from fedssl.cli import main

pytestmark = pytest.mark.usefixtures("unmeasured")


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--compression=TopK",
        "--secure_aggregation=true --clients_per_round=3",
        "--method=SharedSpectral --algorithm=FedSC --server=FedAvg",
        "--method=MetadataMoCo --algorithm=FedMoCo --method.queue_size=40 --server=FedAvg",
    ],
)
def test_inspect_predicts_the_bytes_of_a_round(train, tiny, capsys, flags):
    assert main(["inspect", *tiny, *flags.split()]) == 0
    predicted = re.search(r"receives (\S+) MB and sends (\S+) MB", capsys.readouterr().out).groups()
    last = rows(train(*flags.split()))[-1]
    real = [last[f"comm/bytes_{way}"] / last["train/clients"] / 1e6 for way in ("down", "up")]
    assert list(map(float, predicted)) == pytest.approx(real, rel=1e-3)


def test_inspect_shows_the_data_even_if_training_would_be_refused(tiny, capsys):
    assert main(["inspect", *tiny, "--algorithm=FedEMA"]) == 0
    assert "as training would stop: --algorithm FedEMA" in capsys.readouterr().out
