"""The accelerator's path, on the stand-in GPU. One worker process has it, and serves all tests."""

import multiprocessing
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import stand_in
import torch
from helpers import long, rows, summary
from lightning.pytorch import Callback
from shipped import BROADEST, CASES, OTHERS

from fedssl.cli import main
from fedssl.data import loading
from fedssl.models import Encoder
from fedssl.options.layers import read_arguments
from fedssl.run.building import configure, make_run
from fedssl.run.metric_names import is_shipped_metric
from fedssl.testing.tiny_runs import final_state, write_recipe

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("stand-in")]

DEVICE = stand_in.DEVICE
# They use float64 or fused attention on a CPU alone, so they match it only to rounding.
ROUNDED = {"kernel_infonce", "moco_kernel", "ldawa", "mae"}


@pytest.fixture(autouse=True)
def usual_products(monkeypatch):
    """As on any machine with a GPU, so that the CPU rounds as the stand-in does."""
    monkeypatch.setattr("fedssl.runtime.products._is_quicker_and_exact", lambda: False)


class Counts(Callback):
    """What the last round waited for and launched, and what any step of any round waited for."""

    def __init__(self):
        self.in_steps = Counter()

    def on_fit_start(self, trainer, module):
        for each in [t.trainer for t in getattr(module, "client_trainers", ())] or [trainer]:
            each.callbacks.append(InSteps(self.in_steps))

    def on_train_epoch_start(self, *_):
        self._before = DEVICE.waits.copy(), DEVICE.launches.copy()

    def on_train_batch_end(self, *_):
        self.waits, self.launches = (
            DEVICE.waits - self._before[0],
            DEVICE.launches - self._before[1],
        )


class InSteps(Callback):
    """From the start of a fit's first step to the end of its last, so with the batches between."""

    def __init__(self, waits):
        self.waits = waits

    def on_train_epoch_start(self, *_):
        self._seen = DEVICE.waits.copy()

    def on_train_batch_end(self, *_):
        self.waits.update(DEVICE.waits - self._seen)
        self._seen = DEVICE.waits.copy()


def fit(*flags, measured=False):
    """The tiny recipe, unless the run is resumed."""
    recipe = [write_recipe(Path()), "--rounds=2"] * (not flags[0].startswith("--resume"))
    config, counts = configure(read_arguments([*recipe, *flags])), Counts()
    run = make_run(config, None if measured else [])
    run.callbacks.append(counts)
    run.fit()
    return SimpleNamespace(in_steps=counts.in_steps, waits=counts.waits, launches=counts.launches)


def in_worker(folder, environment, memory, function, *args, **kwargs):
    os.environ.clear()
    os.environ.update(environment)
    DEVICE.reset()
    DEVICE.memory = memory
    with chdir(folder):
        result = function(*args, **kwargs)
    assert not DEVICE.not_on_mps, f"MPS cannot run {DEVICE.not_on_mps}"
    return SimpleNamespace(result=result, waits=DEVICE.waits, launches=DEVICE.launches)


@pytest.fixture(scope="module")
def on_device():
    """Calls a function in the worker. It fails on anything that MPS could not run."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, initializer=stand_in.install) as worker:

        def call(function, *args, memory=2**36, **kwargs):
            where = Path.cwd(), dict(os.environ), memory
            return worker.submit(in_worker, *where, function, *args, **kwargs).result()

        yield call


@pytest.fixture
def fit_there(on_device):
    def run(*flags, **options):
        counts = on_device(fit, *flags, "--accelerator=cuda", **options).result
        assert counts.launches
        return counts

    return run


def assert_same_state(run, other, atol=0.0):
    torch.testing.assert_close(final_state(run), final_state(other), atol=atol, rtol=atol)


def misuse(how):
    there, here = torch.ones(3, device="cuda"), torch.ones(3)
    {
        "mix": lambda: there + here,
        "double": there.double,
        "kernel": there.mode,
        "item": lambda: there[0].item(),
        "mask": lambda: there[there > 0],
        "down": there.cpu,
        "up": here.cuda,
    }[how]()


def test_the_stand_in_notices_what_it_is_there_for(on_device):
    with pytest.raises(RuntimeError, match="one device"):
        on_device(misuse, "mix")
    with pytest.raises(AssertionError, match="float64"):
        on_device(misuse, "double")
    with pytest.raises(AssertionError, match=r"MPS cannot run.*mode"):
        on_device(misuse, "kernel")
    for how in ("item", "mask", "down", "up"):
        assert on_device(misuse, how).waits.total() == 1


@pytest.mark.parametrize("name", [*BROADEST, *long(*OTHERS)])
def test_every_config_gives_the_cpus_weights_and_waits_in_no_step(fit_there, name):
    flags = [*CASES[name], "--precision=32", "--rounds=2", "--clients_per_round=2"]
    counts = fit_there(*flags, "--out=there")
    fit(*flags, "--out=here")
    assert_same_state("there", "here", atol=1e-5 * (name in ROUNDED))
    assert not counts.in_steps
    if Path(flags[0]).parent.name == "methods":
        # To drop an update, the host must look at each of that case's three.
        assert counts.waits.total() <= 4 + 2 * 3 * ("--drop_nonfinite" in flags)


def test_waits_do_not_grow_with_steps_or_clients_and_launches_are_few(fit_there):
    def counts(clients, steps):
        flags = [f"--clients_per_round={clients}", f"--local_steps={steps}", "--encoder=tiny_cnn"]
        return fit_there(*flags, "--batch_size=13", "--precision=32", f"--out={clients}-{steps}")

    one, more_steps, more_clients = counts(1, 2), counts(1, 4), counts(4, 2)
    assert one.waits.total() == more_steps.waits.total() == more_clients.waits.total() == 2
    step = (more_steps.launches.total() - one.launches.total()) / 2
    client = (more_clients.launches.total() - one.launches.total()) / 3
    assert step <= 100
    assert client - 2 * step <= 170


@pytest.mark.parametrize("is_secure", [False, True])
def test_a_cohort_in_one_batch_takes_a_third_of_the_launches_and_the_same_step(
    fit_there, is_secure
):
    flags = ["--clients_per_round=4", "--local_steps=1", "--batch_size=8", "--encoder=tiny_cnn"]
    flags += ["--method.user_verification=1", "--precision=32", f"--secure_aggregation={is_secure}"]
    together, apart = (
        fit_there(*flags, f"--one_batch={one}", f"--out={one}") for one in ("auto", "false")
    )
    assert together.launches.total() <= apart.launches.total() / 3
    assert together.waits.total() <= apart.waits.total()
    assert_same_state("auto", "false", atol=1e-5)


def test_a_whole_vit_with_small_views_and_a_batch_norm_head_takes_one_batch(fit_there):
    flags = ["--encoder=timm/test_vit", "--data.image_size=48", "--views.first_scale=0.625"]
    flags += ["--clients_per_round=4", "--local_steps=1", "--batch_size=8", "--precision=32"]
    together, apart = (
        fit_there(*flags, "--method.head_norm=batch", f"--one_batch={one}", f"--out={one}")
        for one in ("auto", "false")
    )
    assert together.launches.total() <= apart.launches.total() / 2
    assert_same_state("auto", "false", atol=1e-4)


def test_the_states_of_a_whole_cohort_are_fetched_with_one_wait(fit_there):
    counts = fit_there("--method=SogCLR", "--clients_per_round=4", "--encoder=tiny_cnn")
    assert counts.waits.total() == 3


@pytest.mark.parametrize("precision", ["bf16", "16"])
@pytest.mark.parametrize("mode", ["--method=BYOL", "--centralized", "--privacy.noise_multiplier=0"])
def test_half_precision_stays_near_the_cpus_full(fit_there, precision, mode):
    flags = [mode, "--method.head_norm=group", "--local_steps=1", "--encoder=tiny_cnn"]
    flags += ["--privacy.seed=1"] * ("privacy" in mode)
    counts = fit_there(*flags, f"--precision={precision}", "--out=there")
    fit(*flags, "--out=here")
    there, here = (final_state(run)[0] for run in ("there", "here"))
    torch.testing.assert_close(there, here, atol=1e-2, rtol=0)
    assert any(not torch.equal(there[name], here[name]) for name in here)
    assert precision == "16" or not counts.in_steps


@pytest.mark.parametrize(
    "flags",
    [
        "--method=BYOL --method.head_norm=group --method.user_verification=1 --report=true "
        "--data.label_fraction=0.3 --partition=JointShift --views.blur=0.5 --views.turn=1 "
        "--callbacks+=callbacks.sparsity.Sparsity",
        *long(
            "--method=ISogCLR --centralized",
            "--adapter=LoRA --adapter.rank=2 --norm=batch --encoder=tiny_cnn",
        ),
    ],
)
def test_every_measure_gives_the_cpus_values(fit_there, flags):
    flags = [*flags.split(), "--precision=32", "--rounds=1", "--data.limit=80"]
    fit_there(*flags, "--out=there", measured=True)
    fit(*flags, "--out=here", "--report=false", measured=True)
    there, here = (rows(run, timed=False)[-1] for run in ("there", "here"))
    assert {"probe/accuracy", "knn/accuracy", "rank/effective"} <= here.keys()
    assert there == pytest.approx(here, rel=1e-4)
    # Or --keep_best and --callbacks.monitor would refuse a metric that the run has.
    unknown = {name for name in here if not is_shipped_metric(name)}
    assert unknown <= {"features/sparsity", "features/dead"}  # the example callback's


def encode_an_odd_grid():
    encoder, images = Encoder("tiny_cnn", image_size=40), torch.rand(2, 3, 40, 40)
    here = encoder(images).detach().clone()
    torch.testing.assert_close(encoder.cuda()(images.cuda()).cpu(), here)


def test_a_small_cnn_pools_an_odd_grid_as_the_cpu_does(on_device):
    on_device(encode_an_odd_grid)


def count_objectives():
    from fedssl.evaluation.probe import fit_probe

    features = torch.randn(200, 16, generator=torch.Generator().manual_seed(0)).cuda()
    labels = features[:, :3].argmax(dim=1)
    DEVICE.reset()
    fit_probe(features, labels, 3, 1e-3)
    return DEVICE.launches["_log_softmax"]


def test_the_probe_waits_once_for_each_objective(on_device):
    done = on_device(count_objectives)
    assert done.waits.total() == done.result + 1 < 100


def fit_from_the_disk(*flags):
    with mock.patch.object(loading, "_RESIDENT_BYTES", 0):
        return fit(*flags, "--accelerator=cuda")


def test_images_too_many_for_the_device_stay_on_the_disk(on_device, image_folder):
    flags = [f"--data.source={image_folder}", "--partition=JointShift", "--precision=32"]
    counts = on_device(fit_from_the_disk, *flags, "--out=there", memory=1000).result
    whole = on_device(fit_from_the_disk, *flags, "--out=whole").result
    fit(*flags, "--out=here")
    assert_same_state("there", "here")
    assert_same_state("whole", "here")
    assert counts.launches["grid_sampler_2d"] > whole.launches["grid_sampler_2d"] == 0
    assert not counts.in_steps


@pytest.mark.parametrize(
    "flags",
    [
        "--method=BYOL --algorithm=Scaffold --server=FedYogi",
        "--method=SogCLR --faulty=0.25 --fault=nonfinite --drop_nonfinite=true --stragglers=0.5 "
        "--optimizer=lars --momentum=0.9 --gradient_clip=1",
        "--privacy.noise_multiplier=0 --privacy.adaptive --privacy.seed=1",
        "--centralized --momentum=0.9",
    ],
)
def test_a_run_goes_from_the_device_to_the_cpu_and_back(fit_there, flags):
    flags = [*flags.split(), "--rounds=3", "--precision=32", "--encoder=tiny_cnn"]
    fit(*flags, "--out=whole")
    fit_there(*flags, "--out=run", "--stop_after=1")
    fit("--resume=run", "--accelerator=cpu", "--stop_after=2")
    fit_there("--resume=run")
    assert summary("run")["round"] == 3
    assert_same_state("run", "whole")


@pytest.fixture
def launches(on_device, tiny):
    """Runs a command there, where `run` has been trained, and counts its operators."""

    def count(*command):
        done = on_device(main, command)
        assert done.result == 0
        return done.launches.total()

    assert count("train", *tiny, "--accelerator=auto", "--rounds=1", "--out=run")
    return count


def test_evaluate_embed_and_predict_serve_a_run_from_the_device(launches, tiny):
    assert "bf16" in Path("run/config.yaml").read_text()
    assert launches("evaluate", "run", "--shots=[1]", "--finetune=1", "--personalised=true")
    assert launches("embed", "run", tiny[0], "--out=there.npz")
    assert main(["embed", "run", tiny[0], "--out=here.npz", "--accelerator=cpu"]) == 0
    assert np.array_equal(*(np.load(f"{name}.npz")["features"] for name in ("there", "here")))
    assert launches("predict", "run", tiny[0], "--out=there.csv")
    assert main(["predict", "run", tiny[0], "--out=here.csv", "--accelerator=cpu"]) == 0
    assert Path("there.csv").read_text() == Path("here.csv").read_text()


@pytest.mark.long
def test_the_other_commands_serve_it_too(launches, tiny):
    assert launches("audit", "run", "--embedder=run", "--out=audit")
    assert launches("check", "--only=device,resume")
    for command in (["inspect", tiny[0]], ["report", "run"], ["compare", "run"], ["export", "run"]):
        launches(*command)


@pytest.mark.long
@pytest.mark.parametrize("is_signal", [False, True])
def test_own_views_give_the_cpus_weights(fit_there, is_signal):
    Path("mine.py").write_text(
        "import torch, lightly.transforms\n"
        "of_pictures = lambda: lightly.transforms.SimCLRTransform(16)\n"
        "of_signals = lambda: lambda signal: signal + torch.randn_like(signal)\n"
        "encoder = lambda: torch.nn.Conv1d(2, 4, 97)\n"
    )
    flags = ["--views.transform=mine.of_pictures", "--precision=32"]
    if is_signal:
        np.savez("signals.npz", x=torch.randn(60, 2, 100), y=np.arange(60) % 2)
        flags += ["--views.transform=mine.of_signals", "--encoder=mine.encoder"]
        flags += ["--data.source=signals.npz", "--data.image_size=null"]
    fit_there(*flags, "--out=there", measured=True)
    fit(*flags, "--out=here")
    assert_same_state(Path("there"), Path("here"))
