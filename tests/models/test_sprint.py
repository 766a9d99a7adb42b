"""`sprint_cnn` and its Winograd convolutions, against torch's own layers in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fedssl
from fedssl.models import Encoder, sprint, winograd
from fedssl.models.stored_start import encoder_from
from fedssl.runtime import products


def error(ours, exact):
    return float((ours.detach() - exact.detach()).norm() / exact.detach().norm())


def narrow(norm=lambda width: nn.GroupNorm(2, width)):
    network = sprint.sprint_cnn((4, 8, 8, 12), norm)
    for weight in network.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return network


def assert_same_as_in_float64(network, images):
    results = []
    for each, inputs in [(network, images), (copy.deepcopy(network).double(), images.double())]:
        features, trained = each(inputs), [p for p in each.parameters() if p.requires_grad]
        results.append([features, *torch.autograd.grad(features.sin().sum(), trained)])
    assert max(map(error, *results)) < 1e-3


@given(side=st.integers(1, winograd.LONGEST_SIDE), count=st.integers(1, 3))
def test_a_convolution_and_its_gradients_are_torchs(side, count):
    maps = torch.randn(side, side, count, 6, requires_grad=True)
    weight, slope = torch.randn(5, 6, 3, 3, requires_grad=True), torch.randn(side, side, count, 5)
    ours = winograd.convolve(maps, winograd.transformed_kernel(weight, side))
    exact = F.conv2d(maps.permute(2, 3, 0, 1).double(), weight.double(), padding=1)
    results = [
        [each, *torch.autograd.grad((each * slope).sum(), [maps, weight])]
        for each in (ours, exact.permute(2, 3, 0, 1))
    ]
    assert max(map(error, *results)) < 2e-4


@pytest.mark.parametrize("sides", [(8, 8), (13, 13), (20, 20), (28, 28), (40, 40), (16, 24)])
def test_the_network_gives_the_features_and_gradients_of_its_layers(sides, monkeypatch):
    monkeypatch.setattr(sprint, "_CHUNK_PIXELS", 7 * 16 * 16)
    assert_same_as_in_float64(narrow(), torch.randn(17, 3, *sides))


@pytest.mark.parametrize("count", [3, 17], ids=["plain", "winograd"])
def test_an_earlier_layer_joins_the_features_and_gets_no_gradient_that_way(count):
    two, one = Encoder("sprint_two_layers").backbone, Encoder("sprint_cnn").backbone
    one.load_state_dict(two.state_dict())
    images = torch.randn(count, 3, 32, 32)
    earlier = F.adaptive_avg_pool2d(nn.Sequential(*list(one)[:-5])(images), 2).flatten(1)
    assert error(two(images), torch.cat([earlier, one(images)], dim=1)) < 1e-3
    slopes = (torch.autograd.grad(net(images).sin().sum(), net[0].weight) for net in (two, one))
    assert error(*(slope for (slope,) in slopes)) < 1e-5


def test_winograd_gives_them_with_batch_norm_and_with_lora_too():
    assert_same_as_in_float64(narrow(nn.BatchNorm2d), torch.randn(17, 3, 16, 16))
    fedssl.LoRA(rank=2).adapt(adapted := narrow())
    for weight in (p for p in adapted.parameters() if p.requires_grad):
        weight.data.normal_(std=0.05)
    assert_same_as_in_float64(adapted, torch.randn(17, 3, 16, 16))


def test_it_multiplies_less_than_a_third_as_often_unless_a_layer_has_a_hook():
    def multiplications():
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            encoder(torch.rand(32, 3, 32, 32))
        return counter.get_total_flops()

    encoder, seen = Encoder("sprint_cnn"), []
    quick = multiplications()
    encoder.backbone[4].register_forward_hook(lambda *call: seen.append(call[2].shape))
    assert quick < multiplications() / 3
    assert seen == [(32, 128, 8, 8)]


def test_a_replaced_layer_is_run_as_it_is():
    network = narrow()
    network[4] = nn.Conv2d(4, 8, 3, padding=1, bias=True)
    assert_same_as_in_float64(network, torch.randn(17, 3, 16, 16))


def test_where_torch_may_round_products_the_plain_layers_run(monkeypatch):
    monkeypatch.setattr("fedssl.runtime.products._is_quicker_and_exact", lambda: False)
    network, images = narrow(), torch.randn(17, 3, 32, 32)
    assert not torch.equal(network(images), nn.Sequential(*network)(images))
    with products._allowing_bf16():
        assert torch.equal(network(images), nn.Sequential(*network)(images))


def test_an_exported_graph_has_the_plain_layers_and_takes_any_number_of_images():
    network, images = narrow(), torch.randn(20, 3, 16, 16)
    program = torch.export.export(network, (images,), dynamic_shapes=({0: torch.export.Dim("n")},))
    assert error(program.module()(images[:3]), network(images)[:3]) < 1e-4


def test_a_run_on_colour_sees_a_grey_image_as_it_did(train):
    run = train("--encoder=sprint_cnn", "--rounds=1", "--local_steps=1")
    grey = torch.rand(2, 1, 16, 16)
    of_colour = fedssl.load_encoder(run)(grey.expand(-1, 3, -1, -1))
    assert error(encoder_from(str(run), 16, channels=1)(grey), of_colour) < 1e-4
