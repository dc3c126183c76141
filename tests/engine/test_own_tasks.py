"""Models, losses and batches as people really write them."""

from collections import UserDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from toy import Crash, Crashing, Points, Toy, fit, records

import foveal
from foveal.engine.hardware import Hardware


def toy(**methods):
    return type("Toy", (Toy,), methods)


def test_a_named_loss_term_picks_the_weights_where_it_is_lowest(tmp_path):
    task = toy(metric="mse", loss=lambda self, model, batch: {"mse": Toy.loss(self, model, batch), "_one": 1.0})()
    run = fit(tmp_path, task, epochs=5, lr=0.02)
    history = [record["val"] for record in records(tmp_path) if "val" in record]
    assert run.metrics["mse"] == run.metrics["loss"] == min(each["mse"] for each in history) < history[0]["mse"]
    assert run.metrics["one"] == 1


def test_a_term_named_loss_is_the_total(tmp_path):
    def loss(self, model, batch):
        error = Toy.loss(self, model, batch)
        return {"loss": 3 * error, "a": error, "b": 2 * error}

    fit(tmp_path, toy(loss=loss)(), steps=1)
    (record,) = records(tmp_path)
    assert record["loss"] == pytest.approx(3 * record["terms"]["a"])
    assert record["val"]["loss"] == pytest.approx(3 * record["val"]["a"])


def test_a_masked_validation_loss_is_the_same_for_any_batch_size(tmp_path):
    runs = [fit(tmp_path / str(n), Toy(masked=True, val_samples=40), steps=1, lr=1e-12, batch_size=n) for n in (2, 40)]
    assert runs[0].metrics == pytest.approx(runs[1].metrics)


def test_frozen_parameters_stay_frozen_and_a_batch_may_teach_nothing(tmp_path):
    def build_model(self):
        model = Toy.build_model(self)
        self.first = model[0].requires_grad_(False).weight.clone()
        return model

    task = toy(
        build_model=build_model,
        stages=lambda self, model: [foveal.Stage("all", [foveal.Objective(self.loss, model.parameters())])],
        loss=lambda self, model, batch: torch.tensor(0.0) if 3 in batch["index"] else Toy.loss(self, model, batch),
    )()
    fit(tmp_path, task, epochs=2)
    assert torch.equal(load_file(tmp_path / "last.safetensors")["0.weight"], task.first)


def test_a_buffer_that_is_replaced_is_still_guarded(tmp_path):
    class Centred(nn.Linear):
        def forward(self, x):
            if self.training:
                self.centre = 0.9 * self.centre + 0.1 * x.mean(0)
            return super().forward(x - self.centre)

    def build_model(self):
        model = Centred(6, 1)
        model.register_buffer("centre", torch.zeros(6))
        return nn.Sequential(model)

    fit(tmp_path, toy(build_model=build_model)(poisoned=(7,)), epochs=3, batch_size=10)
    assert sum("skipped" in record for record in records(tmp_path)) == 3


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"build_model": lambda self: nn.LazyLinear(1)}, "lazy layers"),
        ({"train_data": lambda self: torch.utils.data.DataLoader(Points(4))}, "DataLoader is not a data set"),
        ({"loss": lambda self, model, batch: model(batch["x"])}, "Return its mean"),
        ({"loss": lambda self, model, batch: (1, 2)}, "not a tuple"),
        ({"loss": lambda self, model, batch: torch.ones(())}, "does not depend on any parameter"),
        (
            {
                "stages": lambda self, _: [
                    foveal.Stage("s", [foveal.Objective(self.loss, nn.Linear(1, 1).parameters())])
                ]
            },
            "outside the model",
        ),
    ],
)
def test_a_task_that_cannot_work_is_told_why(tmp_path, methods, message):
    with pytest.raises(foveal.UsageError, match=message):
        fit(tmp_path, toy(**methods)(), steps=60)


def test_a_model_that_was_edited_does_not_resume(tmp_path):
    with pytest.raises(Crash):
        fit(tmp_path, Crashing(crash_at=2), steps=5)
    with pytest.raises(foveal.UsageError, match="no longer the one"):
        fit(tmp_path, Toy(hazards=True), steps=5)


def test_a_sample_may_derive_its_own_generator_from_torch_s_seed(tmp_path):
    class Derived(Points):
        def __getitem__(self, index):
            seeds.append(torch.initial_seed())
            return super().__getitem__(index)

    seeds = []
    fit(tmp_path, toy(train_data=lambda self: Derived(200))(), epochs=2)
    assert len(set(seeds)) == len(seeds) == 400


def test_every_kind_of_batch_reaches_the_device():
    @dataclass(frozen=True)
    class Boxed:
        value: object

    ones, pair = torch.ones(2), namedtuple("Pair", "first second")
    batch = Boxed(UserDict(a=[pair(ones, "text")], b=(ones,)))
    placed = Hardware(torch.device("meta")).place(batch)
    assert placed.value["a"][0].first.is_meta and placed.value["b"][0].is_meta
    assert placed.value["a"][0].second == "text"
    assert not batch.value["b"][0].is_meta
