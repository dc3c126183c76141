import itertools

import numpy as np
import pytest
import shapely
import torch
from safetensors.torch import load_file
from toy import last_bytes, records

import foveal
from foveal.predict.network import OutlineArchitecture
from foveal.tasks.outline import recurrent, recurrent_loss
from foveal.tasks.outline.recurrent import RecurrentNetwork, VertexDecoder

TINY = {"model": "recurrent", "encoder": "test_resnet", "pretrained": False, "size": 64, "precision": "fp32"}
TINY |= {"device": "cpu", "val_samples": 8, "val_every": 1000, "replay": 8}


@pytest.fixture(scope="module")
def taught(shapes, tmp_path_factory):
    return foveal.train("outline", shapes, out=tmp_path_factory.mktemp("taught"), steps=80, stages="teacher", **TINY)


def changed(before, after):
    old, new = load_file(before / "model.safetensors"), load_file(after / "last.safetensors")
    return {name.partition(".")[0] for name in old if not old[name].equal(new[name])}


@pytest.mark.parametrize("stage", ["joint", "self-critical"])
def test_a_later_stage_runs_alone_and_leaves_the_encoder_as_it_was(stage, taught, shapes, tmp_path):
    settings = TINY | {"model": None, "encoder": None, "size": None, "vertex_temperature": 1, "offset_temperature": 1}
    foveal.train("outline", shapes, out=tmp_path, steps=3, stages=stage, init=taught.folder, **settings)
    assert changed(taught.folder, tmp_path) == {"decoder", "offsets"}
    assert {record["stage"] for record in records(tmp_path)} == {stage}


def test_the_three_stages_resume_bit_identically(shapes, tmp_path, crash_at):
    settings = TINY | {"steps": 12, "batch_size": 2, "checkpoint_every": 1, "val_samples": 2}
    whole = foveal.train("outline", shapes, out=tmp_path / "whole", **settings).folder
    with crash_at(12):
        foveal.train("outline", shapes, out=tmp_path / "broken", **settings)
    assert last_bytes(foveal.resume(tmp_path / "broken").folder) == last_bytes(whole)
    assert [record["stage"] for record in records(whole) if "val" in record] == ["teacher", "joint", "self-critical"]
    assert {"vertices/sampled_iou", "offsets/greedy_iou"} <= records(whole)[-1]["terms"].keys()


def test_the_self_critical_gradient_finds_a_known_square():
    """The only signal is the IoU with a square, and the best shift of each of four vertices is known."""
    torch.manual_seed(0)
    network = RecurrentNetwork(OutlineArchitecture("test_resnet", 32, preset="small"))
    drawn = recurrent.Drawn(torch.tensor([[5, 6, 10, 9]]), torch.tensor([4]), torch.zeros(1))
    mask = torch.zeros(1, 32, 32)
    mask[:, 4:28, 4:28] = 255
    logits = network.offsets.prior.detach().repeat(1, 4, 1).requires_grad_()
    optimiser, greedy = torch.optim.Adam([logits], 0.2), []
    for _ in range(250):
        shifts, log_probability = recurrent.choose(logits.expand(32, -1, -1, -1), 1.0)
        sampled = torch.stack([recurrent_loss.iou(network, drawn, each, mask) for each in shifts])
        greedy.append(recurrent_loss.iou(network, drawn, logits.argmax(dim=2), mask))
        optimiser.zero_grad()
        recurrent_loss.self_critical(sampled, greedy[-1], log_probability.sum(dim=2))["loss"].backward()
        optimiser.step()
    assert greedy[0] < 0.2 and greedy[-1] > 0.7


def test_targets_are_smoothed_and_offsets_lead_back_to_the_vertices():
    smoothed = recurrent_loss.smoothed(torch.tensor([4, 0]), 3)
    assert smoothed[0].tolist() == pytest.approx(np.array([0, 1, 0, 1, 2, 1, 0, 1, 0]) / 6)
    assert smoothed[1].tolist() == pytest.approx(np.array([2, 1, 0, 1, 0, 0, 0, 0, 0]) / 4)

    network = RecurrentNetwork(OutlineArchitecture("test_resnet", 224, preset="published"))
    polygon = np.array([[0.113, 0.2], [0.87, 0.131], [0.5, 0.893]])
    targets = recurrent_loss.targets(polygon, 28, 70, np.random.default_rng(0))
    points = network.points(*(each[:3] for each in (targets.near_cells, targets.shifts)))
    assert sorted((points * 112).round(6).tolist()) == sorted(np.round(polygon * 112).tolist())


@torch.no_grad()
def test_a_wide_beam_finds_what_brute_force_does():
    torch.manual_seed(3)
    decoder, features = VertexDecoder(4, (4, 4), grid=2), torch.randn(1, 4, 2, 2)

    def mean_log_probability(cells):
        trail, total = decoder.begin(features), 0.0
        for step, following in enumerate([*cells[1:], 4], start=1):
            logits, trail = decoder(trail, torch.tensor([cells[:step]]))
            logits[0, [*cells[:step], *([4] if step < 3 else [])]] = -torch.inf
            total += logits.log_softmax(1)[0, following]
        return total / len(cells)

    every = [[0, *rest] for count in (2, 3) for rest in itertools.permutations([1, 2, 3], count)]
    found = recurrent.search(decoder, features[0], torch.tensor(0), 64, torch.zeros(0, dtype=torch.long))
    assert found.tolist() == max(every, key=mean_log_probability)


def test_it_learns_and_keeps_fixed_vertices_greedily_and_with_a_beam(taught, shapes):
    model, fixed = foveal.load(taught.folder), [(22.5, 31.25), (70.0, 64.5), (23.0, 31.5)]
    losses = [record["terms"]["cells"] for record in records(taught.folder)]
    assert np.mean(losses[-10:]) < 0.8 * np.mean(losses[:5])
    for model.beam in (1, 4):
        vertices = model.outline(shapes / "images/val/val-0000.png", (20, 30, 60, 40), fixed).vertices
        assert set(fixed) <= set(vertices) and shapely.Polygon(vertices).is_valid


@pytest.mark.parametrize(("reward", "terms"), [(True, "vertices/sampled_iou"), (False, "cells")])
def test_it_adapts_by_reward_or_from_polygons(reward, terms, taught, shapes, tmp_path):
    foveal.adapt(taught.folder, shapes, out=tmp_path, objects=4, reward=reward)
    assert terms in records(tmp_path)[0]["terms"]
    assert reward is False or changed(taught.folder, tmp_path) <= {"decoder", "offsets"}


def test_the_published_size_takes_a_step(shapes, tmp_path):
    settings = {"preset": "published", "steps": 1, "batch_size": 2, "val_samples": 1, "stages": "teacher", "replay": 0}
    run = foveal.train("outline", shapes, out=tmp_path, model="recurrent", pretrained=False, **settings)
    network = foveal.load(run.folder).predictor.network.module
    assert network(torch.zeros(1, 3, 224, 224)).features.shape == (1, 128 + 2, 28, 28)
    assert (network.decoder.lower.hidden, network.decoder.upper.hidden) == (64, 16)
