"""A flag that does nothing is refused or remarked on, and a wrong one before any work."""

from pathlib import Path
from typing import Annotated

import pytest
from helpers import ROOT, identical, long, rows, summary

import fedssl
from fedssl.cli import main
from fedssl.models import Encoder, save_encoder
from fedssl.options.layers import read_arguments
from fedssl.options.marks import Needs
from fedssl.run.building import check_flags, configure
from fedssl.run.flags import default_options, list_options
from fedssl.run.idle import idle_flags, remarks_on_flags
from fedssl.run.metric_names import is_shipped_metric

# An idle flag, its switch, and flags of a file that turn the switch off where the default is on.
IDLE = [
    ("momentum=0.9", "optimizer", "optimizer: adam"),
    ("method.lars_trust=0.1", "optimizer", ""),
    ("method.head_lr=0.1", "method.head_warmup", ""),
    ("method.final_temperature=0.3", "method.temperature_schedule", ""),
    ("method.mixture_weight=0.2", "method.mixture", "method: KernelInfoNCE"),
    ("method.gaussian_temperature=0.2", "method.mixture_weight", "method: MoCo"),
    ("method.user_vectors=cohort", "method.user_verification", ""),
    ("method.user_images=2", "method.user_verification", ""),
    ("method.label_weight=2", "data.label_fraction", ""),
    ("method.frozen_statistics=true", "encoder", ""),
    ("norm=batch", "encoder", "encoder: tiny_vit"),
    ("server.hold=0.5", "server.schedule", ""),
    (
        "algorithm.first_share=0.5",
        "algorithm.scale",
        "{method: BYOL, algorithm: FedEMA, algorithm.scale: 1}",
    ),
    ("fault=noisy", "faulty", ""),
    ("fault_scale=2", "fault", "{faulty: 0.5, fault: nonfinite}"),
    ("secure_bits=32", "secure_aggregation", ""),
    ("secure_threshold=0.9", "secure_aggregation", ""),
    ("privacy.clip=1", "privacy.epsilon", ""),
    ("privacy.quantile=0.9", "privacy.adaptive", "privacy.epsilon: 8"),
    ("views.hue=0.2", "views.jitter", "views.jitter: 0"),
    ("views.grey=0.5", "data.channels", "data.channels: 1"),
    ("views.growth=0.5", "views.first_scale", ""),
    ("data.keep_by=random", "data.keep", ""),
    ("data.proxy=run", "data.keep", ""),
    ("data.labels_by=client", "data.label_fraction", ""),
    ("classifier.delta=0.01", "classifier.epsilon", ""),
    ("classifier.positive=a", "classifier.sensitivity", ""),
    ("classifier.steps=5", "classifier.enabled", "classifier.enabled: false"),
]


def remarks(*flags):
    config = configure(read_arguments(flags))
    check_flags(config)
    return [line for line in remarks_on_flags(config) if not line.startswith("Dropped")]


def file_with(text):
    Path("own.yaml").write_text(text or "seed: 0")
    return "--config=own.yaml"


@pytest.fixture
def no_work(monkeypatch):
    """Reading any data fails the test."""
    monkeypatch.setattr("fedssl.run.building.make_data", lambda _: pytest.fail("it read the data"))
    monkeypatch.setattr("fedssl.run.candidates.make_data", lambda _: pytest.fail("it tried one"))


@pytest.mark.parametrize(("flag", "switch", "file"), IDLE, ids=[case[0] for case in IDLE])
def test_it_is_refused_if_typed_and_remarked_on_from_a_file(flag, switch, file, refused, no_work):
    name, value = flag.split("=")
    words = f"--{name} does nothing with --{switch} "
    assert words in refused(file_with(file), f"--{flag}")
    assert not Path("runs").exists()
    if name != "privacy.clip":  # which a file gives at its default, as a stored config does
        Path("more.yaml").write_text(f"{name}: {value}")
        (line,) = remarks(file_with(file), "--config=more.yaml")
        assert line.startswith(words)


@pytest.mark.parametrize(
    ("flags", "line"),
    [
        ("--optimizer=adam --momentum=0.9", "--momentum does nothing with --optimizer adam."),
        ("--centralized=true --dropout=0.5", "--dropout does nothing with --centralized true."),
        ("--local_steps=2 --local_epochs=3", "--local_epochs does nothing with --local_steps 2."),
        ("--image_budget=99 --rounds=3", "--rounds does nothing with --image_budget 99."),
        (
            "--config=configs/baselines/pooled.yaml --algorithm=FedProx --algorithm.mu=1",
            "--algorithm, --algorithm.mu do nothing with --centralized true.",
        ),
        (
            "--config=configs/sites.yaml --partition.clients=4",
            "--partition.clients does nothing with --partition Natural.",
        ),
        (
            "--adapter=Frozen --lr=1 --server.lr=1",
            "--lr, --server.lr do nothing with --adapter Frozen.",
        ),
        (
            "--method=Supervised --method.projection_dim=8",
            "--method.projection_dim does nothing with --method Supervised.",
        ),
    ],
)
def test_with_its_switch_or_a_kind_of_run_it_is_remarked_on(flags, line):
    assert remarks(*flags.split()) == [line]


@pytest.mark.parametrize(
    ("file", "flags"),
    [
        ("", "--adapter=Frozen"),  # the demo's recipe has a batch size and a server
        ("rounds: 5", "--image_budget=99"),
        ("local_epochs: 5", "--local_steps=2"),
        ("optimizer: adam", "--momentum=0"),
        ("centralized: true", "--secure_aggregation=false --algorithm=Average"),
        ("{optimizer: adam, method.lars_trust: 0.001}", "--seed=1"),
    ],
)
def test_nothing_is_said_of_recipes_overrides_defaults_and_what_is_turned_off(file, flags):
    assert remarks(file_with(file), *flags.split()) == []


def test_nothing_is_said_of_a_stored_configs_flags(train):
    run = train("--rounds=1", "--momentum=0.5", "--classifier.enabled=false")
    assert remarks(f"--config={run}/config.yaml", "--optimizer=adam") == []


def test_a_flag_passes_if_any_candidate_gives_it_an_effect(no_work, refused):
    file = file_with("candidates: [{optimizer: adam}, {optimizer: sgd}]")
    assert remarks(file, "--momentum=0.9") == []
    assert "--fault does nothing" in refused(file, "--fault=noisy")


def test_a_switch_that_the_method_turns_on_itself_counts(refused, no_work):
    save_encoder(Encoder("tiny_cnn", image_size=16), "start.safetensors")
    check_flags(configure(read_arguments(["--encoder=start.safetensors", "--method.head_lr=0.01"])))
    assert "--method.head_warmup 0" in refused("--method.head_lr=0.01")


class Mine(fedssl.SimCLR):
    def __init__(
        self,
        pull: float = 0.0,
        reach: Annotated[float, Needs("method.pull")] = 1.0,
        momentum: float = 0.0,
        **kwargs,
    ):
        super().__init__(**kwargs)


def test_a_users_class_has_the_needs_that_it_declares_and_no_others(refused, no_work):
    mine = "--method=test_idle_flags.Mine"
    assert "--method.reach does nothing with --method.pull 0" in refused(mine, "--method.reach=2")
    assert remarks(mine, "--optimizer=adam", "--momentum=0.5") == []
    assert remarks(mine, "--adapter=Frozen", "--method.pull=1") == []


def test_every_switch_is_a_flag_that_the_class_has():
    needs = [
        (option.flag, need.switch, {own.flag for own in listing.options})
        for listing in list_options()
        for option in listing.options
        for need in option.needs
    ]
    assert len(needs) > 100
    assert [(f, s) for f, s, own in needs if s not in own and s not in default_options()] == []


def other_value(option, value):
    """Returns another value within the option's limits, or None if its type is no simple one."""
    words = [word for word in option.type_name.split(" | ") if word not in (str(value), "null")]
    if "bool" in words:
        return not value
    if words[0] not in ("int", "float"):
        return None if {"str", "type"} & set(words) or "[" in words[0] else words[-1]
    other = (value or 1) * 0.9 if words[0] == "float" else (value or 1) + 1
    return max(other, getattr(option.limits, "at_least", None) or other)


@pytest.mark.parametrize(
    "kind",
    [
        "--optimizer=adam --views.jitter=0 --local_steps=2 --participation=0.5",
        "--centralized=true",
        "--adapter=Frozen",
        *long("--method=KernelInfoNCE", "--method=MoCo", "--method=MAE --encoder=tiny_vit"),
        *long("--method=BYOL --data.label_fraction=0.5", "--privacy.epsilon=8 --privacy.seed=1"),
    ],
)
def test_a_run_is_the_same_whatever_its_idle_flags_say(kind, train, tiny):
    config = configure(read_arguments([*tiny, *kind.split()]))
    # Their classes refuse these values beside the others, whether or not they would be used.
    refusing = ("privacy.", "secure_aggregation", "deadline", "client_spread")
    changed = {
        flag: value
        for flag in idle_flags(config)
        if not flag.startswith(refusing)
        and (value := other_value(config.options[flag], config[flag])) is not None
    }
    assert len(changed) > 10
    Path("idle.yaml").write_text("\n".join(f"{flag}: {value}" for flag, value in changed.items()))
    plain = train(*kind.split(), out="plain")
    # Beneath the other flags, so that what is typed counts as it did.
    changed_run = train("--config=idle.yaml", *kind.split())
    encoders = [fedssl.load_encoder(run).state_dict() for run in (plain, changed_run)]
    assert identical(*encoders)
    # A frozen run still logs its unused server's rate, and the rank of its untrained projector.
    unused = {"server/lr", "rank/projection"} if kind == "--adapter=Frozen" else set()
    for row, other in zip(*(rows(run, timed=False) for run in (plain, changed_run)), strict=True):
        assert {name for name in row | other if row.get(name) != other.get(name)} <= unused
    assert changed.keys() <= set(summary(plain)["without_effect"])


def test_compare_does_not_tell_runs_apart_by_an_idle_flag(train, capsys):
    quick = ["--rounds=1", "--classifier.enabled=false"]
    for seed, (optimizer, momentum) in enumerate([("adam", 0), ("adam", 0.9), ("sgd", 0.9)]):
        train(*quick, f"--optimizer={optimizer}", f"--momentum={momentum}", out=f"runs/{seed}")
    groups = fedssl.compare("runs", plot=None)
    assert [(row["group"], row["runs"]) for row in groups] == [
        ("optimizer=adam", 2),
        ("optimizer=sgd", 1),
    ]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--keep_best=best", "--keep_best best is no metric of this run"),
        ("--keep_best=train/los", "did you mean train/loss?"),
        ("--keep_best=classifier/val_acuracy", "did you mean classifier/val_accuracy?"),
        ("--callbacks+=EarlyStopping --callbacks.monitor=val_loss", "--callbacks.monitor val_loss"),
        ("--stragglers=0.5 --local_steps=1", "raise --local_steps"),
        ("--stragglers=2", "--stragglers must be"),
        ("--clients_per_round=41", "more than the 40 of --partition.clients"),
        ("--clients_per_round=5 --secure_aggregation --algorithm=Median", "needs single updates"),
    ],
)
def test_a_mistake_is_refused_before_any_data_is_read(flags, words, no_work, refused):
    assert words in refused(*flags.split())
    assert not Path("runs").exists()


def test_a_metric_that_only_this_run_lacks_is_refused_at_round_0_and_frees_the_folder(
    tiny, train, refused
):
    lacking = "--keep_best=classifier/val_iou"
    assert "is no metric of this run" in refused(*tiny, lacking, "--out=run")
    assert summary(train("--rounds=1"))["round"] == 1


def test_every_metric_in_the_reference_passes_the_early_check():
    page = (ROOT / "docs/reference/metrics.md").read_text("utf-8")
    names = [word for word in page.split("`")[1::2] if "/" in word and "." not in word]
    assert len(names) > 50
    assert [name for name in names if not is_shipped_metric(name)] == []


def test_stragglers_that_have_no_step_to_leave_out_are_remarked_on(train, capsys):
    train("--rounds=1", "--stragglers=0.5", "--batch_size=32", "--classifier.enabled=false")
    assert "--stragglers does nothing, as no client takes two" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["refit", "distil"])
def test_refit_and_distil_speak_only_of_typed_flags(command, train, capsys, refused_command):
    thinned = ["--data.label_fraction=0.5", "--data.labels_by=client", "--probe.hidden_labels"]
    thinned += ["--data.keep=0.9", f"--data.proxy={train('--rounds=1', out='proxy')}"]
    train("--rounds=1", *thinned, "--secure_aggregation=false", "--secure_bits=32")
    more = ["--report=false", *(["--rounds=1"] if command == "distil" else [])]
    capsys.readouterr()
    assert main([command, "run", "--out=new", *more]) == 0
    assert "nothing" not in capsys.readouterr().out
    line = refused_command(command, "run", "--out=other", "--secure_bits=32", *more)
    assert "--secure_bits does nothing with --secure_aggregation false" in line
