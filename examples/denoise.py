"""A task that is not built in: a denoising autoencoder. Run it with python, or with torchrun."""

import sys

import torch
from torch import nn

import foveal


class Waves(torch.utils.data.Dataset):
    def __init__(self, count, seed):
        self.phases = torch.rand(count, 1, generator=torch.Generator().manual_seed(seed)) * 6.28

    def __len__(self):
        return len(self.phases)

    def __getitem__(self, index):
        clean = torch.sin(torch.linspace(0, 12, 64) + self.phases[index])
        return clean + 0.5 * torch.randn(64), clean  # foveal seeds each sample


class Denoise(foveal.Task):
    def build_model(self):
        return nn.Sequential(nn.Linear(64, 16), nn.GELU(), nn.Linear(16, 64))

    def train_data(self):
        return Waves(1024, seed=0)

    def val_data(self):
        return Waves(128, seed=1)

    def loss(self, model, batch):
        noisy, clean = batch
        return nn.functional.mse_loss(model(noisy), clean)


if __name__ == "__main__":
    out = sys.argv[1] if len(sys.argv) > 1 else "runs/denoise"
    run = foveal.Trainer(Denoise(), foveal.TrainConfig(out=out, epochs=10, lr=0.01)).fit()
    print(f"The noise had a mean square of 0.25, and {run.metrics['loss']:.3f} is left.")
