"""`fedssl.Run` from a script."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import SMALL, federation, identical, rows, saved_weights, state, summary
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from torch.utils.data import TensorDataset

import fedssl
from fedssl.callbacks import KNN
from fedssl.cli import main


def run(*models, out="mine", **options):
    quiet = {"wandb": fedssl.Tracking(mode="disabled"), "accelerator": "cpu", "report": False}
    return fedssl.Run(*models, out=out, **{"rounds": 2} | quiet | options)


def stored(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


@pytest.mark.slow
def test_a_script_gets_the_folder_that_the_flags_give(data, train):
    module = federation(
        data,
        fedssl.VICReg(**SMALL, head_norm="group", lr=0.001),
        partition=fedssl.LabelSkew(alpha=2, clients=4),
        algorithm=fedssl.FedProx(mu=0.5),
        server=fedssl.FedYogi(),
        views=fedssl.Views(grey=0.5),
        privacy=fedssl.Privacy(noise_multiplier=0.01, seed=1),
        seed=np.int64(3),
    )
    returned = run(module, out=Path("mine"), report=True).fit()
    flags = (
        "--method=VICReg --lr=0.001 --partition=LabelSkew --partition.alpha=2 --algorithm=FedProx"
    )
    flags += " --algorithm.mu=0.5 --server=FedYogi --views.grey=0.5 --seed=3 --report=true"
    theirs = train(
        *flags.split(),
        "--encoder=small_cnn",
        "--method.head_norm=group",
        "--privacy.noise_multiplier=0.01",
        "--privacy.seed=1",
    )
    assert returned == summary("mine")
    assert stored("mine") == stored(theirs)
    assert identical(saved_weights("mine"), saved_weights(theirs))
    assert rows("mine", timed=False) == rows(theirs, timed=False)
    assert sorted(os.listdir("mine")) == sorted(os.listdir(theirs))  # noqa: PTH208


@pytest.mark.slow
@pytest.mark.parametrize("method", [fedssl.SimCLR, fedssl.BYOL])
def test_the_same_objects_new_ones_and_the_command_line_all_resume_it(data, method):
    def made():
        return federation(data, method(**SMALL))

    run(made(), rounds=4, out="whole", measures=[]).fit()
    run(module := made(), rounds=1, resume=True, measures=[]).fit()
    run(module, rounds=2, resume=True, measures=[]).fit()
    assert run(made(), rounds=4, stop_after=3, resume="mine", out=None).fit()["round"] == 3
    assert main(["train", "--resume=mine"]) == 0
    assert identical(saved_weights("mine"), saved_weights("whole"))


def test_resuming_a_finished_run_gives_the_objects_its_weights(data):
    first = run(trained := federation(data)).fit()
    assert run(fresh := federation(data), resume=True).fit() == first
    assert identical(state(fresh), state(trained))


def test_other_objects_cannot_resume_it(data):
    run(federation(data), stop_after=1).fit()
    with pytest.raises(fedssl.UsageError, match=r"method\.temperature cannot change from 0\.5"):
        run(federation(data, fedssl.SimCLR(**SMALL, temperature=0.1)), resume=True).fit()


@pytest.mark.slow
def test_pooled_training_resumes_and_opens_in_the_commands(data, refused):
    def made():
        return fedssl.SimCLR(**SMALL), fedssl.Pooled(data, batch_size=16, seed=2)

    run(*made(), out="whole", precision="bf16").fit()
    run(*made(), stop_after=1, precision="bf16").fit()
    assert "go on from its script" in refused("--resume=mine")
    assert run(*made(), resume=True, precision="bf16").fit()["train/images"] == 65
    assert identical(saved_weights("mine"), saved_weights("whole"))
    assert main(["evaluate", "mine", "--shots=1"]) == 0


@pytest.mark.slow
def test_objects_that_no_flag_can_make_are_named_and_never_guessed(image_folder, refused_command):
    data = fedssl.ImageData(TensorDataset(torch.rand(60, 3, 16, 16), torch.arange(60) % 2))
    options = {"callbacks": [EarlyStopping("round", mode="max")], "measures": [KNN(k=3)]}
    run(federation(data), stop_after=1, **options).fit()
    assert (stored("mine")["data"]["source"], stored("mine")["knn"]) == (
        "<Python TensorDataset>",
        {"k": 3},
    )
    assert "give --data.source" in refused_command("train", "--resume=mine")
    assert "give --data.source" in refused_command("evaluate", "mine")
    assert "EarlyStopping" in refused_command(
        "train", "--resume=mine", f"--data.source={image_folder}"
    )
    assert run(federation(data), resume=True, **options).fit()["round"] == 2
    assert main(["compare", "mine", "--metric=knn/accuracy", "--plot=null"]) == 0
    assert main(["report", "mine"]) == 0
    assert main(["evaluate", "mine", f"--data.source={image_folder}", "--shots=1"]) == 0


def test_a_subclass_of_views_is_not_resumed_as_plain_views(data, refused):
    class Dim(fedssl.Views):
        def __call__(self, *arguments, **options):
            return super().__call__(*arguments, **options) / 2

    run(federation(data, views=Dim()), stop_after=1, measures=[]).fit()
    assert "made in Python with Dim" in refused("--resume=mine")


def test_a_measure_of_the_users_is_not_lost_on_resume(data, refused):
    class Mine(fedssl.callbacks.Measure):
        def measure(self, snapshot):
            return {"mine/round": snapshot.round}

    run(federation(data), stop_after=1, measures=[Mine()]).fit()
    assert "made in Python with Mine" in refused("--resume=mine")
    assert run(federation(data), resume=True, measures=[Mine()]).fit()["mine/round"] == 2


def test_a_model_that_was_trained_before_is_called_so(data, capsys):
    run(module := federation(data), measures=[]).fit()
    assert "trained before" not in capsys.readouterr().out
    run(module, out="again", measures=[]).fit()
    assert "trained before" in capsys.readouterr().out


def test_ctrl_c_and_divergence_are_raised_with_the_folder_in_order(data):
    interrupt = LambdaCallback(on_train_epoch_end=lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        run(federation(data), callbacks=[interrupt], measures=[]).fit()
    assert summary("mine")["round"] == 1
    with pytest.raises(fedssl.Diverged):
        run(federation(data, fedssl.SimCLR(**SMALL, lr=1e30)), out="wild", measures=[]).fit()
    assert summary("wild")["round"] == 0


def test_it_fits_in_a_thread(data):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(run(federation(data), measures=[]).fit).result()["round"] == 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"round": 3}, "did you mean rounds"),
        ({"rounds": 2.5}, "--rounds"),
        ({"accelerator": "tpu"}, "--accelerator"),
        ({"resume": True, "out": None}, "needs out"),
        ({"precision": "bf16"}, "no option precision"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(data, options, words):
    with pytest.raises(fedssl.UsageError, match=words):
        run(federation(data), **options)
    assert not Path("mine").exists()


def test_a_method_without_data_is_refused():
    with pytest.raises(fedssl.UsageError, match="Pooled"):
        run(fedssl.SimCLR())
