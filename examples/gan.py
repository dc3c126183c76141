"""Two alternating optimisers: a GAN that learns to draw points on a ring of radius 2."""

import sys

import torch
from torch import nn
from torch.nn.functional import softplus

import foveal


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


def ring(count):
    angles = torch.arange(count) * 2 * torch.pi / count
    return torch.utils.data.TensorDataset(2 * torch.stack([angles.cos(), angles.sin()], dim=1))


def draw(model, like):
    return model["generator"](torch.randn(len(like), 4, device=like.device))


class Gan(foveal.Task):
    metric = "radius_error"
    lower_is_better = frozenset({"radius_error"})

    def build_model(self):
        return nn.ModuleDict({"generator": network(4, 2), "critic": network(2, 1)})

    def train_data(self):
        return ring(2048)

    def val_data(self):
        return ring(256)

    def stages(self, model):
        critic = foveal.Objective(self.critic_loss, model["critic"].parameters(), name="critic", lr=4e-3)
        generator = foveal.Objective(self.loss, model["generator"].parameters(), name="generator")
        return [foveal.Stage("adversarial", [critic, generator])]

    def critic_loss(self, model, batch):
        (real,) = batch
        critic, fake = model["critic"], draw(model, real).detach()
        return {"real": softplus(-critic(real)).mean(), "fake": softplus(critic(fake)).mean()}

    def loss(self, model, batch):
        return softplus(-model["critic"](draw(model, batch[0]))).mean()

    def count(self, model, batch, samples):
        return {"radius_error": (draw(model, batch[0]).norm(dim=1) - 2).abs().sum()}


if __name__ == "__main__":
    out = sys.argv[1] if len(sys.argv) > 1 else "runs/gan"
    config = foveal.TrainConfig(out=out, steps=1200, batch_size=64, optimizer="adam", momentum=0.5, weight_decay=0)
    run = foveal.Trainer(Gan(), config).fit()
    print(f"Drawn points are {run.metrics['radius_error']:.2f} from the ring.")
