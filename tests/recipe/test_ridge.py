"""Leave-one-out probabilities, against scikit-learn's ridge regression fitted once for each group."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from foveal.recipe import ridge
from foveal.recipe.ridge import held_out_probabilities


def clusters(samples: int, width: int, several: bool, noise: float = 1.5) -> tuple[torch.Tensor, torch.Tensor]:
    generator = np.random.default_rng(0)
    targets = generator.random((samples, 3)) < [0.5, 0.3, 0.15] if several else np.eye(3)[np.arange(samples) % 3]
    features = targets @ generator.normal(size=(3, width)) + noise * generator.normal(size=(samples, width))
    return torch.tensor(features).float(), torch.tensor(targets).float()


@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize("width", [8, 80])
def test_they_are_those_of_a_fit_without_the_group(monkeypatch, width, several):
    monkeypatch.setattr(ridge, "_PENALTIES", (0.3,) * 8)
    monkeypatch.setattr(ridge, "_CHUNK", 16)
    features, targets = clusters(45, width, several, noise=3)
    groups = np.random.default_rng(1).integers(30, size=45)
    fitted = np.arange(45) < 35
    found = held_out_probabilities(features, targets, several, torch.tensor(groups), torch.tensor(fitted)).double()

    std = features[fitted].std(0, correction=0)
    standardised = (features / (std + 0.02 * std.mean()) / width**0.5).numpy()
    fits = (Ridge(0.3).fit(standardised[rows], targets[rows]) for rows in fitted & (groups != groups[:, None]))
    scores = np.vstack([fit.predict(row[None]) for fit, row in zip(fits, standardised, strict=True)])
    logits = found.logit() if several else found.log() - found.log().mean(1, keepdim=True)
    for own, wanted in zip(logits.T, scores.T, strict=True):
        assert np.corrcoef(own, wanted)[0, 1] > 0.99999


@pytest.mark.parametrize("several", [False, True])
def test_they_are_calibrated(several):
    features, targets = clusters(3000, 12, several, noise=2.5)
    found = held_out_probabilities(features, targets, several)
    for low in (0.0, 0.25, 0.5, 0.75):
        within = (low <= found) & (found < low + 0.25)
        assert abs(targets[within].mean() - found[within].mean()) < 0.06


def test_a_copy_does_not_vouch_for_a_wrong_label():
    features, targets = clusters(30, 200, several=False)
    features, targets = features.repeat(2, 1), targets.repeat(2, 1)
    targets[[0, 30]] = targets[1].clone()
    assert held_out_probabilities(features, targets, False)[0].argmax() == 1
    assert held_out_probabilities(features, targets, False, torch.arange(60) % 30)[0].argmax() == 0
    assert held_out_probabilities(features, targets, False, torch.zeros(60)).unique().tolist() == [pytest.approx(1 / 3)]
