import math

import pytest
import timm
import torch
from torch import nn

from foveal.engine.optimisers import build_optimiser
from foveal.nn import int8
from foveal.nn.dinov2 import SMALL, Dinov2
from foveal.nn.initialise import initialise, keep_weights


@pytest.mark.parametrize(
    ("scheme", "deviation"),
    [
        ("normal", lambda inputs, outputs: 0.02),
        ("xavier", lambda inputs, outputs: math.sqrt(2 / (inputs + outputs))),
        ("kaiming", lambda inputs, outputs: math.sqrt(2 / inputs)),
    ],
)
def test_initialisation_has_its_scheme_s_spread(scheme, deviation):
    torch.manual_seed(0)
    conv, linear, lstm, gru = layers = nn.Conv2d(32, 64, 3), nn.Linear(200, 100), nn.LSTM(80, 60), nn.GRU(80, 60)
    initialise(nn.ModuleList(layers), scheme)
    cases = [
        (conv.weight, 288, 576),
        (linear.weight, 200, 100),
        (lstm.weight_ih_l0, 80, 60),
        (gru.weight_hh_l0, 60, 60),
    ]
    for weight, inputs, outputs in cases:
        assert weight.std().item() == pytest.approx(deviation(inputs, outputs), rel=0.05)
    assert not linear.bias.any()


def test_orthogonal_initialisation_treats_each_gate_alone_and_spares_pretrained_modules():
    lstm, pretrained = nn.LSTM(8, 8), nn.Linear(4, 4)
    before = pretrained.weight.clone()
    keep_weights(pretrained)
    initialise(nn.ModuleList([lstm, pretrained]), "orthogonal")
    for gate in lstm.weight_hh_l0.chunk(4):
        torch.testing.assert_close(gate @ gate.T, torch.eye(8))
    assert torch.equal(pretrained.weight, before)


def test_decay_spares_norms_biases_and_recurrent_weights():
    model = nn.ModuleDict({"linear": nn.Linear(2, 2), "norm": nn.LayerNorm(2), "gru": nn.GRU(2, 2)})
    optimiser = build_optimiser(model, dict.fromkeys(model.parameters(), 0.1), "adamw", 0.9, 0.05)
    decayed = {id(p) for group in optimiser.param_groups if group["weight_decay"] for p in group["params"]}
    assert {name for name, p in model.named_parameters() if id(p) in decayed} == {"linear.weight", "gru.weight_ih_l0"}


@torch.no_grad()
def test_dinov2_equals_timm_s_model_at_any_size():
    reference = timm.create_model("vit_small_patch14_dinov2", depth=2, dynamic_img_size=True, init_values=1.0).eval()
    model = Dinov2(SMALL, blocks=2).eval()
    list(model(torch.rand(1, 3, 28, 56), taps=[1]))  # nothing of this pass may outlive the new weights
    model.load_state_dict({name: reference.state_dict()[name] for name in model.state_dict()})
    for images in (torch.rand(2, 3, 28, 56), torch.rand(1, 3, 42, 42)):
        (tokens,) = model(images, taps=[1])
        torch.testing.assert_close(reference.norm(tokens), reference.forward_features(images), atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not int8.is_available(), reason="needs an x86 CPU")
@torch.no_grad()
def test_eight_bit_layers_stay_close_despite_a_huge_channel():
    torch.manual_seed(0)
    model, scale = nn.Sequential(nn.Linear(128, 64)), torch.ones(128)
    scale[3] = 30
    fast = int8.quantised(model)
    fast(torch.randn(2000, 128) * scale + 2)
    inputs = torch.randn(4, 50, 128) * scale + 2
    error = (fast(inputs) - model(inputs)).std() / model(inputs).std()
    assert 0 < error < 0.04
