"""Muon's step against a singular value decomposition, and the rest of its groups against AdamW."""

import copy

import pytest
import torch
from torch import nn

from foveal.engine.optimisers import build_optimiser, step_if


def model_with_gradients():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(8, 32, 3), nn.Linear(24, 48), nn.Linear(32, 32), nn.Linear(32, 4))
    for parameter in model.to(memory_format=torch.channels_last).parameters():
        parameter.grad = torch.randn_like(parameter)
    return model


def optimiser_of(model, name, decay=0.0):
    """The third layer has a lower rate, as a pretrained one does."""
    rates = {each: 0.001 if key.startswith("2") else 0.01 for key, each in model.named_parameters()}
    return build_optimiser(model, rates, name, 0.9, decay)


@pytest.mark.parametrize("layer", [0, 1])
def test_a_new_layer_steps_along_its_gradient_s_singular_vectors_by_about_as_much_on_each(layer):
    model = model_with_gradients()
    weight = model[layer].weight
    before, gradient = weight.detach().clone(), weight.grad.flatten(1).clone()
    step_if(torch.tensor(True), optimiser_of(model, "muon"))
    left, _, right = torch.linalg.svd(gradient, full_matrices=False)
    step = left.T @ (before - weight).flatten(1) @ right.T / (0.01 * 0.2 * max(gradient.shape) ** 0.5)
    assert step.diagonal().min() > 0.65 and step.diagonal().max() < 1.25
    assert (step - step.diagonal().diag()).abs().max() < 0.01


def test_pretrained_layers_output_layers_and_biases_take_adamw_s_step():
    models = {name: model_with_gradients() for name in ("muon", "adamw")}
    for name, model in models.items():
        step_if(torch.tensor(True), optimiser_of(model, name, decay=0.1))
    own, plain = (model.state_dict() for model in models.values())
    assert {key for key in own if not own[key].equal(plain[key])} == {"0.weight", "1.weight"}


def test_a_step_that_is_not_finite_changes_nothing():
    model = model_with_gradients()
    step_if(torch.tensor(True), optimiser := optimiser_of(model, "muon", decay=0.1))
    before = copy.deepcopy((model.state_dict(), optimiser.state_dict()["state"]))
    model[0].weight.grad[0] = torch.nan
    step_if(torch.tensor(False), optimiser)
    torch.testing.assert_close((model.state_dict(), optimiser.state_dict()["state"]), before, atol=0, rtol=0)
