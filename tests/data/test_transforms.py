"""A user's own transform as the views."""

import dataclasses
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from grid import FLAGS
from helpers import SMALL, federation, fitted, identical, long, saved_weights, state, trainer
from lightly.transforms import BYOLTransform, BYOLView1Transform, DINOTransform, SimCLRTransform
from torch import nn
from torchvision import transforms as v1
from torchvision.transforms import v2

import fedssl
from fedssl.cli import main
from fedssl.data import Batches, Crops
from fedssl.data.transforms import views_for
from fedssl.flower.deployable import deployable, rehearse
from fedssl.flower.policy import Policy
from fedssl.options.layers import read_arguments
from fedssl.testing import contract_test

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def simclr():
    return SimCLRTransform(input_size=16)


def from_every_generator(image):
    noise = 0.01 * torch.randn_like(image) + 0.01 * random.random()
    return image * np.random.uniform(0.8, 1) + noise


def noisy():
    return from_every_generator


def normalised(images):
    return (images - MEAN.view(3, 1, 1)) / STD.view(3, 1, 1)


def batch_from(transform, data, counts=(2,), seed=0):
    views, rng = views_for(transform, data), np.random.default_rng(seed)
    crops = [Crops(count) for count in counts]
    (batch,) = Batches(data.train.pixels, [np.array([4, 1, 7])], views, rng, crops=crops)
    return batch


class Noting(nn.Module):
    """Notes what it is given, in a list that its copies share."""

    inputs = []  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(2), nn.Flatten())

    def forward(self, images):
        Noting.inputs.append(images.detach().clone())
        return self.layers(images)


@pytest.mark.parametrize(
    "mirror",
    [
        v1.Compose([v1.RandomHorizontalFlip(1), v1.ToTensor()]),
        v1.Compose([v1.RandomHorizontalFlip(1), v1.ToTensor(), v1.Normalize(MEAN, STD)]),
        v1.RandomHorizontalFlip(1),  # returns a PIL image
        v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(1)]),  # returns bytes
        v2.Compose([v2.RandomHorizontalFlip(1), v2.Normalize([0.5], [0.5])]),  # takes no PIL image
        lambda image: np.asarray(image)[:, ::-1],
        lambda image: image.copy_(image.flip(-1)),
        lambda image: (image.flip(-1), image.flip(-1)),
    ],
)
def test_each_kind_of_transform_gives_views_in_0_to_1(data, mirror):
    before = data.train.pixels.clone()
    batch = batch_from(mirror, data)
    assert batch.indices.tolist() == [4, 1, 7]
    expected = (before[[4, 1, 7]].flip(-1) / 255).expand(2, -1, -1, -1, -1)
    torch.testing.assert_close(batch.views, expected, atol=1e-6, rtol=0)
    assert torch.equal(data.train.pixels, before)


def test_the_network_sees_the_transforms_output_and_plain_images_normalised_alike(data):
    returned, transform = [], simclr()

    def noting(image):
        returned.append(transform(image))
        return returned[-1]

    method = fedssl.SimCLR(**SMALL | {"encoder": Noting})
    module = federation(data, method, views=noting, clients_per_round=1, local_steps=1)
    returned.clear()
    Noting.inputs.clear()
    fedssl.Run(module, rounds=1, out="run", measures=[], accelerator="cpu", report=False).fit()
    expected = torch.stack([views[place] for place in (0, 1) for views in returned[:8]])
    (trained_on,) = (images for images in Noting.inputs if len(images) == len(expected))
    torch.testing.assert_close(trained_on, expected, atol=1e-5, rtol=0)

    images = data.test.pixels / 255
    fedssl.load_encoder("run", encoder=Noting)(images)
    torch.testing.assert_close(Noting.inputs[-1], normalised(images))
    again = fedssl.SimCLR(**SMALL | {"encoder": Noting, "encoder_weights": "run"})
    federation(data, again).method(images)
    torch.testing.assert_close(Noting.inputs[-1], normalised(images))


def test_a_new_encoder_takes_the_normalisation_and_a_trained_one_keeps_its_own(data, train):
    new = federation(data, fedssl.BYOL(**SMALL), views=simclr()).method
    for encoder in (new.encoder, new.target[0]):
        torch.testing.assert_close(encoder.mean.flatten(), MEAN)
        torch.testing.assert_close(encoder.std.flatten(), STD)
    trained = fedssl.SimCLR(**SMALL | {"encoder": str(train("--rounds=1"))})
    assert federation(data, trained, views=simclr()).method.encoder.scaling["mean"] == [0.5] * 3


def generator_states():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


def test_views_follow_from_the_seed_and_leave_the_global_generators_alone(data):
    before = generator_states()
    first = batch_from(from_every_generator, data).views
    assert generator_states() == before
    random.seed(5), np.random.seed(5), torch.manual_seed(5)
    assert torch.equal(batch_from(from_every_generator, data).views, first)
    assert not torch.equal(first[0], first[1])
    assert not torch.equal(batch_from(from_every_generator, data, seed=1).views, first)


def test_a_second_pass_for_the_cohort_sees_the_same_views(data):
    seen = {}

    class Checking(fedssl.SimCLR):
        def loss(self, batch):
            if batch.indices.tolist() != [0, 1]:  # the trial on a made-up batch
                seen.setdefault(tuple(batch.indices.tolist()), []).append(batch.views.clone())
            return super().loss(batch)

    fitted(data, Checking(**SMALL, user_verification=1), rounds=1, views=simclr(), local_steps=2)
    assert len(seen) == 4
    for first, *later in seen.values():
        assert later
        assert all(torch.equal(first, views) for views in later)


def test_a_list_keeps_its_order_and_views_of_another_size_are_more_views(data):
    def graded(image):
        return [image, image / 2, *(image[:, :8, :8] / k for k in (3, 4, 5))]

    batch = batch_from(graded, data, counts=(2, 3))
    images = data.train.pixels[[4, 1, 7]] / 255
    torch.testing.assert_close(batch.views, torch.stack([images, images / 2]))
    small = torch.stack([images[..., :8, :8] / k for k in (3, 4, 5)])
    torch.testing.assert_close(batch.more_views, (small,))


@pytest.mark.parametrize(
    ("method", "views", "shapes"),
    [
        (
            lambda: fedssl.DINO(**SMALL, local_crops=3),
            DINOTransform(global_crop_size=16, local_crop_size=8, n_local_views=3),
            [(2, 16), (3, 8)],
        ),
        (
            lambda: fedssl.SimCLR(**SMALL),
            fedssl.Views(transform=v2.RandomCrop(12), count=3),
            [(3, 12)],
        ),
        (lambda: fedssl.SimCLR(**SMALL), lambda image: [image.flip(1)] * 4, [(4, 16)]),
        (lambda: fedssl.MAE(encoder="tiny_vit"), simclr(), [(1, 16)]),
        *long(
            (
                lambda: fedssl.BYOL(**SMALL, user_verification=1, user_vectors="cohort"),
                BYOLTransform(*[BYOLView1Transform(input_size=16)] * 2),
                [(2, 16)],
            )
        ),
    ],
)
def test_methods_train_on_the_views_that_they_want(data, method, views, shapes, monkeypatch):
    method, batches = method(), []
    loss = type(method).loss
    monkeypatch.setattr(type(method), "loss", lambda *a: batches.append(a[1]) or loss(*a))
    fitted(data, method, rounds=1, views=views, local_steps=1)
    assert [(len(v), v.shape[-1]) for v in (batches[-1].views, *batches[-1].more_views)] == shapes


def test_pooled_training_takes_a_transform_too(data):
    def weights(views):
        method = fedssl.SimCLR(**SMALL)
        trainer(1).fit(method, fedssl.Pooled(data, views=views, batch_size=32))
        return method

    first = weights(simclr())
    torch.testing.assert_close(first.encoder.mean.flatten(), MEAN)
    assert identical(state(first), state(weights(simclr())))
    assert not identical(state(first), state(weights(SimCLRTransform(16, min_scale=0.9))))


OWN_GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("transform", "complaint"),
    [
        (SimCLRTransform(), "views of 224 pixels, .* have 16: lower its size"),
        (lambda x: (x - 0.5) / 0.5, "views of mean -0.8.*torchvision's Normalize"),
        (lambda x: x * 255, "views of mean 2.*torchvision's Normalize"),
        (lambda x: x / 255, "torchvision's Normalize"),
        (lambda x: (x - x.mean()) / x.std(), "torchvision's Normalize"),
        (lambda x: [v2.Normalize([m], [1])(x) for m in (0.4, 0.5)], "normalises in several ways"),
        (v2.Grayscale(), "turns 3 x 16 x 16 into 1 x 16 x 16"),
        (lambda x: x[:, : random.randint(8, 16)], "the same shapes each time"),
        (lambda x: x * OWN_GENERATOR.uniform(0.9, 1), "other views from the same seed"),
        (lambda x: x * float("nan"), "not finite"),
        (lambda x: {"image": x}, "returned a dict"),
        (lambda x: [], "returned 0 views"),
        (lambda x, y: x, "fails on a PIL image .* and on a float tensor of 3 x 16 x 16"),
        (DINOTransform(16, local_crop_size=8), r"takes 2 views, and the transform gives 2 \+ 6"),
        (fedssl.Views(transform=simclr(), count=4), "--views.count is 4"),
        (7, "is a int: give a callable"),
    ],
)
def test_a_transform_that_would_train_wrongly_is_refused_at_once(data, transform, complaint):
    with pytest.raises(fedssl.UsageError, match=complaint):
        federation(data, views=transform)


def test_a_size_or_number_that_the_method_cannot_take_is_refused(data):
    with pytest.raises(fedssl.UsageError, match="tiny_vit cannot take: give it the size 12"):
        federation(data, fedssl.SimCLR(encoder="tiny_vit"), views=v2.RandomCrop(13))
    with pytest.raises(fedssl.UsageError, match="no loss for more than two views"):
        federation(data, fedssl.MoCo(**SMALL), views=lambda image: [image] * 3)


def test_a_script_resumes_exactly_and_its_run_can_be_evaluated(data):
    def run(out, **options):
        module = federation(data, views=simclr())
        options |= {"measures": [], "accelerator": "cpu", "report": False}
        fedssl.Run(module, rounds=2, out=out, **options).fit()

    run("whole")
    run("halves", stop_after=1)
    run("halves", resume=True)
    assert identical(saved_weights("whole"), saved_weights("halves"))
    stored = yaml.safe_load(Path("whole/config.yaml").read_text())
    assert stored["views"]["transform"] == "<Python SimCLRTransform>"
    assert 0 <= fedssl.evaluate("whole", shots=[1])["probe/accuracy"] <= 1


def test_the_flag_keeps_its_code_and_no_other_command_imports_it(train, image_folder, refused):
    source = "from lightly.transforms import SimCLRTransform\nmake = lambda: SimCLRTransform(16)\n"
    Path("my_views.py").write_text(source)
    run = train("--views.transform=my_views.make", "--rounds=1", "--report=true")
    assert (run / "code/my_views.py").read_text() == source
    assert fedssl.load_encoder(run).scaling["mean"] == pytest.approx(MEAN.tolist())
    flags = f"--data.source={image_folder}", "--encoder=tiny_cnn", "--partition.clients=4"
    assert "raised TypeError" in refused(*flags, "--views.transform=torch.flip")

    config = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(config.replace("my_views.make", "trap.make"))
    Path("trap.py").write_text("open('imported', 'w').close()")
    assert main(["evaluate", str(run), "--shots=[1]", "--finetune=1"]) == 0
    assert main(["refit", str(run), "--out=refit"]) == 0
    assert not Path("imported").exists()


def test_a_site_runs_a_transform_only_once_it_has_approved_the_code():
    source = "from lightly.transforms import SimCLRTransform\nmake = lambda: SimCLRTransform(16)\n"
    Path("my_views.py").write_text(source)
    flags = "--views.transform=my_views.make", "--rounds=1", "--clients_per_round=3"
    terms = rehearse(deployable(read_arguments([*FLAGS, *flags])), ["a", "b", "c"])
    assert terms.bundle == {"my_views.py": source}
    assert any("bundle of code" in line for line in Policy(source="sites/a").objections(terms))
    unbundled = dataclasses.replace(terms, bundle={})
    assert any(
        "as --views.transform" in line for line in Policy(source="sites/a").objections(unbundled)
    )


CONTRACT = contract_test(
    {
        "lightly": ["--views.transform=test_transforms.simclr", "--method=VICReg", "--lr=1e-4"],
        "generators": ["--views.transform=test_transforms.noisy", "--views.count=3"],
    }
)


@pytest.mark.xdist_group("transforms")
@pytest.mark.usefixtures("forks")
@pytest.mark.parametrize("case", ["lightly", *long("generators")])
@pytest.mark.parametrize("promise", ["resume", "graphs", *long("clients", "batch")])
def test_own_views_keep_the_contract(case, promise, tmp_path_factory):
    CONTRACT(case, promise, tmp_path_factory)
