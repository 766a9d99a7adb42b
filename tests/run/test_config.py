import re
from pathlib import Path

import pytest
import yaml
from helpers import ROOT

import fedssl
from fedssl.cli import main
from fedssl.options.layers import read_arguments
from fedssl.run.options import RunOptions
from fedssl.run.parsing import parse
from fedssl.run.roles import ROLES
from fedssl.storage import RunFolder


def configure(*flags):
    return parse(read_arguments(flags))


def dotted(tree):
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from ((f"{name}.{k}".removesuffix(".class_path"), v) for k, v in value.items())
        elif name != "config":
            yield name, value


def write(name, text):
    Path(name).write_text(text)
    return f"--config={name}"


def test_later_files_beat_earlier_ones_and_flags_beat_files_wherever_they_stand():
    first = write("a.yaml", "rounds: 1\nlr: 0.1\nseed: 1\nviews: {flip: 0.1, grey: 0.1}")
    second = write("b.yaml", "rounds: 2\nlr: 0.2\nviews.grey: 0.2")
    config = configure("--rounds", "3", first, second)
    names = ["rounds", "lr", "seed", "views.flip", "views.grey"]
    assert [config[name] for name in names] == [3, 0.2, 1, 0.1, 0.2]


@pytest.mark.parametrize(
    ("flags", "name", "expected"),
    [
        (["--centralized=False"], "centralized", False),
        (["--centralized", "True"], "centralized", True),
        (["--centralized", "--seed=1"], "centralized", True),
        (["--local_steps=None"], "local_steps", None),
        (["--wandb.name=None"], "wandb.name", None),
        (["--wandb.name=007"], "wandb.name", "007"),
        (["--data.source=2024"], "data.source", "2024"),
        (["--lr=1e-05"], "lr", 1e-5),
        (["--lr=1"], "lr", 1.0),
        (["--rounds=010"], "rounds", 10),
        (["--rounds=2.0"], "rounds", 2),
        (["--rounds=1e4"], "rounds", 10_000),
        (["--batch-size", "32"], "batch_size", 32),
        (["--optimizer=Adam"], "optimizer", "adam"),
        (["--precision=16"], "precision", "16"),
        (["--method=simsiam"], "method", "SimSiam"),
        (["--method.head_norm=none"], "method.head_norm", "none"),
        (["--method.head_norm=None"], "method.head_norm", None),
        (["--data={'limit': None, 'val_fraction': 1e-05}"], "data.val_fraction", 1e-5),
        (["--method.gamma=2", "--method=KernelInfoNCE"], "method.gamma", 2.0),
    ],
)
def test_flags_get_their_declared_type(flags, name, expected):
    value = configure(*flags)[name]
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    "text",
    [
        "lr: 1e-3\nmethod: {class_path: SpectralCL, mu: 2}",
        "lr: '0.001'\nmethod: {class_path: fedssl.SpectralCL, init_args: {mu: 2}}",
        "\ufefflr: 1E-3\r\n\r\nmethod: SpectralCL\r\nmethod.mu: 2\r\nviews:\r\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_spellings_of_a_file_agree(text, encoding):
    Path("c.yaml").write_bytes(
        text.removeprefix("\ufeff" * (encoding == "utf-16")).encode(encoding)
    )
    expected = configure("--lr=0.001", "--method=SpectralCL", "--method.mu=2")
    assert configure("--config=c.yaml").values() == expected.values()


def test_switching_the_method_keeps_the_settings_of_its_optimiser():
    file = write("c.yaml", "method: {head_warmup: 3, head_lr: 0.5, lars_trust: 0.1}")
    switched = configure(file, "--method=SimSiam")
    names = "head_warmup", "head_lr", "lars_trust"
    assert [switched[f"method.{name}"] for name in names] == [3, 0.5, 0.1]


def test_switching_a_class_keeps_shared_settings_and_resets_its_own():
    file = write(
        "c.yaml",
        """
        method: {temperature: 0.9, user_verification: 2}
        partition: {class_path: LabelSkew, alpha: 5, clients: 7}
        server: {class_path: FedAdam, lr: 0.003, schedule: cosine}
        """,
    )
    switched = configure(
        file, "--method=KernelInfoNCE", "--partition=JointShift", "--server=FedAvg"
    )
    assert [switched[n] for n in ("method.temperature", "partition.alpha", "server.lr")] == [
        0.1,
        0.1,
        1,
    ]
    shared = ("method.user_verification", "partition.clients", "server.schedule")
    assert [switched[name] for name in shared] == [2, 7, "cosine"]
    same = configure(file, "--method=SimCLR", "--server=FedAdam")
    assert (same["method.temperature"], same["server.lr"]) == (0.9, 0.003)


def test_a_file_lies_over_those_that_it_includes_from_beside_it_or_the_package():
    Path("sub").mkdir()
    write("sub/a.yaml", "config: configs/cifar10/quick.yaml\nrounds: 1\nlr: 0.5\nseed: 1")
    write("b.yaml", "rounds: 2\nlr: 0.6")
    config = configure(write("sub/c.yaml", "rounds: 3\nconfig: [a.yaml, ../b.yaml]"))
    assert [config[name] for name in ("rounds", "lr", "seed", "local_steps")] == [3, 0.6, 1, 2]


def test_the_papers_grid_differs_only_in_data_shift_and_labels():
    grid = [path for path in ROOT.glob("configs/*/*_s[kh]*.yaml") if path.parent.name != "parts"]
    cells = [configure(f"--config={path}").values() for path in grid]
    axes = ["data.source", "partition", "data.label_fraction"]
    assert len({tuple(cell[axis] for axis in axes) for cell in cells}) == len(cells) == 18
    differing = {flag for cell in cells for flag in cell if cell[flag] != cells[0].get(flag)}
    assert differing - {"partition.bins", "partition.clients"} == set(axes)


def test_epochs_in_a_later_layer_replace_earlier_steps():
    file = write("c.yaml", "local_steps: 2")
    assert configure(file, "--local_epochs=3")["local_steps"] is None
    assert configure(file, "--local_epochs=3", "--local_steps=4")["local_steps"] == 4


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--round 3", "did you mean --rounds"),
        ("--temperature 3", "--method.temperature"),
        ("--method SimSiam --method.temperature 1", "--method.temperature for SimSiam"),
        ("--method Nope", "SimCLR"),
        ("--method nowhere.Nope", "nowhere"),
        ("--method os.system", "Python's own library"),
        ("--method fedssl.FedAvg", "subclass of Method"),
        ("--server", "FedAvg"),
        ("stray", "stray"),
        ("--rounds", "--rounds needs a value"),
        ("--rounds 2.5", "--rounds"),
        ("--rounds 1:30", "--rounds"),
        ("--rounds 0", "--rounds"),
        ("--rounds None", "--rounds"),
        ("--lr -1", "--lr"),
        ("--lr nan", "--lr"),
        ("--lr fast", "--lr"),
        ("--seed -1", "--seed"),
        ("--batch_size 1", "--batch_size"),
        ("--local_steps 0", "--local_steps"),
        ("--clients_per_round 5", "--clients_per_round"),
        ("--partition.clients 1000", "--partition.clients"),
        ("--partition LabelSkew --partition.alpha 0", "--partition.alpha"),
        ("--method.temperature 0", "--method.temperature"),
        ("--method.user_verification -1", "--method.user_verification"),
        ("--encoder vgg", "small_cnn"),
        ("--precision 8", "bf16"),
        ("--views.crop_min 1.5", "--views.crop_min"),
        ("--data.val_fraction 1", "--data.val_fraction"),
        ("--eval_every 0", "--eval_every"),
        ("--probe.labels 0", "--probe.labels"),
        ("--stop_after soon", "--stop_after"),
        ("--wandb.mode loud", "offline"),
        ("--wandb.mode online", "wandb login"),
        ("--config gone.yaml", "gone.yaml"),
        ("--resume gone", "gone"),
        ("--callbacks+ EarlyStopping", "--callbacks.monitor"),
        ("--callbacks.patience 3", "--callbacks+"),
    ],
)
def test_mistakes_are_refused_in_one_line_before_anything_is_written(flags, words, tiny, refused):
    assert words in refused(*tiny, *flags.split())
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("rounds: [", "line 1"),
        ("- rounds", "not a config"),
        ("", "empty"),
        ("rounds: 1\nrounds: 2", "two values"),
        ("views: {flop: 1}", "--views.flip"),
        ("lr: !!python/object/apply:os.getcwd []", "--lr"),
        ("a: &a [*a]", "nests"),
        ("a: " + "[" * 5000, "nests"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(9)),
            "values",
        ),
        ("#" * 2**21, "1 MiB"),
        ("config: bad.yaml", "includes itself"),
        ("config: [gone.yaml]", "gone.yaml"),
    ],
    ids=range(12),
)
def test_bad_files_are_refused_in_one_line(text, words, refused):
    assert words in refused(write("bad.yaml", text))


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("1h30m", 5400), ("1.5 hours", 5400), ("01:30:00", 5400), ("1:00:00:05", 86_405)],
)
def test_durations(text, seconds):
    assert (
        RunOptions(stop_after=configure(f"--stop_after={text}")["stop_after"]).stop_seconds
        == seconds
    )


def test_help_with_a_class_shows_its_flags(capsys):
    assert main(["train", "--method", "KernelInfoNCE", "--help"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "--method.gamma GAMMA The exponent" in text
    assert "--method.user_verification" in text
    assert "--method.mu" not in text


def test_help_is_one_screen_of_real_flags_and_help_all_has_every_flag(capsys):
    assert main(["train", "--help"]) == 0
    short = capsys.readouterr().out
    assert main(["train", "--help-all"]) == 0
    everything = set(re.findall(r"^  --([\w.]+)", capsys.readouterr().out, re.MULTILINE))
    assert len(short.splitlines()) <= 30
    assert set(re.findall(r"--([\w.]*\w)", short)) - {"help"} < everything
    assert everything == {*parse([]).values(), "out", "resume", "config"}


@pytest.mark.parametrize(
    ("role", "name"), [(flag, name) for flag, role in ROLES.items() for name in role.built_in]
)
def test_every_flag_of_every_built_in_class_has_words(role, name):
    config = parse([{role: name}])
    for part in config.sections.values():
        described = "\n".join(filter(None, (vars(cls).get("__doc__") for cls in part.cls.__mro__)))
        for flag in part.flags:
            assert re.search(rf"^ +{part.argument(flag)}: \S", described, re.MULTILINE), flag


@pytest.mark.parametrize(
    "path",
    sorted(set(ROOT.glob("configs/**/*.yaml")) - set(ROOT.glob("configs/sweeps/*"))),
    ids=str,
)
def test_shipped_configs_are_found_from_any_folder_and_survive_being_stored(path):
    config = configure(f"--config={path.relative_to(ROOT)}")
    assert isinstance(config.make("method"), fedssl.Method)
    # Plain YAML is the oracle for what the file itself says.
    for flag, value in dotted(yaml.safe_load(path.read_text())):
        found = config[flag]
        assert found == (float(value) if isinstance(found, float) else value), flag
    RunFolder(".").write_config(config.nested())
    assert configure("--config=config.yaml").values() == config.values()
