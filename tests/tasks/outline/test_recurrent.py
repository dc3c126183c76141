import dataclasses
import itertools

import numpy as np
import pytest
import shapely
import torch
from safetensors.torch import load_file
from toy import last_bytes, records

import foveal
from foveal.labels import masks
from foveal.predict.network import OutlineArchitecture
from foveal.tasks.outline import recurrent, recurrent_loss
from foveal.tasks.outline.recurrent import RecurrentNetwork, VertexDecoder
from foveal.tasks.outline.self_critical import VERTEX_PRICE, Greedy, policy_loss
from foveal.tasks.outline.task import OutlineTask

TINY = {"model": "recurrent", "encoder": "test_resnet", "pretrained": False, "size": 64, "precision": "fp32"}
TINY |= {"device": "cpu", "val_samples": 8, "val_every": 1000, "replay": 8}


@pytest.fixture(scope="module")
def taught(shapes, tmp_path_factory):
    return foveal.train("outline", shapes, out=tmp_path_factory.mktemp("taught"), steps=80, stages="teacher", **TINY)


def changed(before, after):
    old, new = load_file(before / "model.safetensors"), load_file(after / "last.safetensors")
    return {name.partition(".")[0] for name in old if not old[name].equal(new[name])}


@pytest.mark.parametrize(("stage", "encoder"), [("joint", set()), ("self-critical", {"pyramid", "neck", "first"})])
def test_a_later_stage_runs_alone_and_trains_its_own_parts(stage, encoder, taught, shapes, tmp_path):
    settings = TINY | {"model": None, "encoder": None, "size": None}
    foveal.train("outline", shapes, out=tmp_path, steps=3, stages=stage, init=taught.folder, **settings)
    assert changed(taught.folder, tmp_path) == {"decoder", "offsets"} | encoder
    assert {record["stage"] for record in records(tmp_path)} == {stage}


def test_the_three_stages_resume_bit_identically(shapes, tmp_path, crash_at):
    settings = TINY | {"steps": 12, "batch_size": 2, "checkpoint_every": 1, "val_samples": 2}
    whole = foveal.train("outline", shapes, out=tmp_path / "whole", **settings).folder
    with crash_at(12):
        foveal.train("outline", shapes, out=tmp_path / "broken", **settings)
    assert last_bytes(foveal.resume(tmp_path / "broken").folder) == last_bytes(whole)
    assert [record["stage"] for record in records(whole) if "val" in record] == ["teacher", "joint", "self-critical"]
    assert {"cell_policy", "shift_policy", "greedy_iou"} <= records(whole)[-1]["terms"].keys()


def test_the_policy_gradient_is_that_of_the_expected_reward():
    torch.manual_seed(0)
    logits, table, repeats = torch.randn(3, 5, requires_grad=True), torch.rand(3, 5), 20000
    policy = torch.distributions.Categorical(logits=logits)
    (exact,) = torch.autograd.grad(-(policy.probs * table).sum() - 0.1 * policy.entropy().sum(), logits)
    loss = policy_loss(logits.repeat(repeats, 1), lambda steps, choices: table.numpy()[steps % 3, choices], 0.1)
    assert torch.autograd.grad(loss / repeats, logits)[0].numpy() == pytest.approx(exact.numpy(), abs=0.002)


def test_each_choice_is_rewarded_by_the_polygon_that_it_leads_to():
    """The model drew a square through the centres of four cells, and the mask is its upper left half."""
    network = RecurrentNetwork(OutlineArchitecture("test_resnet", 256, preset="small"))
    truth = shapely.Polygon([(36, 36), (228, 36), (36, 228)])
    mask = masks.from_polygons([np.array(truth.exterior.coords)], (256, 256))

    def cells(*points):
        return np.array([y // 8 * 32 + x // 8 for x, y in points])

    def reward(*points):
        polygon = shapely.Polygon(points)
        return polygon.intersection(truth).area / polygon.union(truth).area - VERTEX_PRICE * len(points)

    a, b, c, d = (36, 36), (228, 36), (228, 228), (36, 228)
    greedy = Greedy(network, torch.from_numpy(cells(a, b, c, d)), torch.full((4,), 15 * 15 // 2), mask)
    inward, ahead, back, end = (188, 180), (44, 228), (84, 36), 32 * 32
    found = greedy.with_cells(np.array([1, 1, 1, 2, 3]), np.array([*cells(inward, ahead, back), end, end]))
    wanted = [reward(a, b, inward, d), reward(a, b, ahead), 0.5 - 6 * VERTEX_PRICE, reward(a, b, c), reward(a, b, c, d)]
    assert found == pytest.approx(wanted, abs=0.005)
    assert found[2] < found[4], "a step back draws the same square, with more vertices"
    assert greedy.with_cells(np.array([0]), cells(ahead)) < 0, "two vertices cover nothing"
    found = greedy.with_shifts(np.array([2, 0]), np.array([0, 15 * 15 - 1]))
    assert found == pytest.approx([reward(a, b, (214, 214), d), reward((50, 50), b, c, d)], abs=0.005)


def test_samples_differ_from_the_greedy_choice_unless_they_are_cold(taught, shapes, tmp_path, monkeypatch):
    tried = []

    def with_cells(self, steps, cells, rewards=Greedy.with_cells):
        tried.append(len(steps) / len(set(steps)))
        return rewards(self, steps, cells)

    monkeypatch.setattr(Greedy, "with_cells", with_cells)
    settings = TINY | {"steps": 1, "batch_size": 2, "val_samples": 1, "stages": "self-critical", "init": taught.folder}
    foveal.train("outline", shapes, out=tmp_path / "usual", **settings)
    foveal.train("outline", shapes, out=tmp_path / "cold", vertex_temperature=1e-6, **settings)
    assert min(tried[:2]) > 2 and tried[2:] == [1, 1]


def test_a_run_of_format_1_resumes_in_the_self_critical_stage(taught, shapes, tmp_path, crash_at, monkeypatch):
    """That stage had an optimiser for each decoder, and other default temperatures."""

    def with_two_objectives(self, model, stages=OutlineTask.stages):
        return [dataclasses.replace(each, objectives=2 * each.objectives) for each in stages(self, model)]

    settings = TINY | {"steps": 3, "batch_size": 2, "val_samples": 1, "checkpoint_every": 1, "out": tmp_path}
    settings |= {"stages": "self-critical", "init": taught.folder}
    with monkeypatch.context() as patch, crash_at(2):
        patch.setattr(OutlineTask, "stages", with_two_objectives)
        foveal.train("outline", shapes, vertex_temperature=0.2, offset_temperature=0.5, **settings)
    config = tmp_path / "config.toml"
    config.write_text(config.read_text().replace("format = 2", "format = 1"))
    assert foveal.train("outline", shapes, **settings).steps == 3
    assert "Resuming from step" in (tmp_path / "train.log").read_text()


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


def test_it_adapts_from_polygons(taught, shapes, tmp_path):
    foveal.adapt(taught.folder, shapes, out=tmp_path, objects=4)
    assert "cells" in records(tmp_path)[0]["terms"]


def test_the_reward_alone_raises_the_iou(taught, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(recurrent_loss, "targets", lambda *_: ())  # no polygon reaches the loss
    run = foveal.adapt(taught.folder, shapes, out=tmp_path, objects=30, round=15, reward=True)
    assert run.metrics["iou"] > foveal.load(taught.folder).evaluate(shapes)["iou"] + 0.07


def test_the_published_size_takes_a_step(shapes, tmp_path):
    settings = {"preset": "published", "steps": 1, "batch_size": 2, "val_samples": 1, "stages": "teacher", "replay": 0}
    run = foveal.train("outline", shapes, out=tmp_path, model="recurrent", pretrained=False, **settings)
    network = foveal.load(run.folder).predictor.network.module
    assert network(torch.zeros(1, 3, 224, 224)).features.shape == (1, 128 + 2, 28, 28)
    assert (network.decoder.lower.hidden, network.decoder.upper.hidden) == (64, 16)
