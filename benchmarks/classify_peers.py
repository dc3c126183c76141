"""The peers of `classify.py`, each on a pretrained ResNet-18.

Their clocks cover only reading the training images and training. Imports, choosing a size and a rate, and the final
validation are free. Each schedule is stretched to end with the budget, and they train in bf16 where that is native.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import timm
import timm.loss
import timm.optim
import timm.scheduler
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

MODEL = "resnet18.a1_in1k"
EPOCHS = 5


def autocast() -> torch.autocast:
    return torch.autocast("cpu", torch.bfloat16, torch.cpu._is_avx512_bf16_supported())


def size_for(data: Path, seconds: float, epochs: float) -> int:
    """The largest size, up to 224 and to twice the images' own, at which that many epochs of training fit."""
    files = ImageFolder(data / "train").samples
    model, times = timm.create_model(MODEL).to(memory_format=torch.channels_last), []
    for _ in range(3):
        start = time.monotonic()
        with autocast():
            logits = model(torch.rand(32, 3, 128, 128).contiguous(memory_format=torch.channels_last))
        logits.sum().backward()
        times.append(time.monotonic() - start)
    per_pixel, largest = min(times) / 32 / 128**2, min(224, 2 * min(Image.open(files[0][0]).size))
    return next((s for s in range(largest, 64, -32) if len(files) * epochs * per_pixel * s * s < seconds), 64)


def plain_loader(folder: Path, size: int) -> DataLoader:
    steps = [
        transforms.Resize((size, size)),
        transforms.ToTensor(),
        transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ]
    return DataLoader(ImageFolder(folder, transforms.Compose(steps)), 32)


@torch.no_grad()
def outputs(model: torch.nn.Module, loader: DataLoader) -> tuple[torch.Tensor, torch.Tensor]:
    model.eval()
    results, labels = zip(*((model(images), labels) for images, labels in loader), strict=True)
    return torch.cat(results), torch.cat(labels)


def probe(data: Path, seconds: float) -> dict:
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    size, model = (
        size_for(data, seconds, epochs=0.7),
        timm.create_model(MODEL, pretrained=True, num_classes=0),
    )
    start = time.monotonic()
    regression = make_pipeline(
        StandardScaler(), GridSearchCV(LogisticRegression(max_iter=500), {"C": [0.01, 0.1, 1]}, cv=3)
    )
    regression.fit(*(each.numpy() for each in outputs(model, plain_loader(data / "train", size))))
    spent = time.monotonic() - start
    top1 = regression.score(*(each.numpy() for each in outputs(model, plain_loader(data / "val", size))))
    return {"top1": top1, "seconds": spent, "how": f"{size} px"}


def timm_fine_tune(data: Path, seconds: float) -> dict:
    """AdamW, warm-up and cosine, label smoothing, and timm's training transform with a mild crop."""
    size = size_for(data, seconds, EPOCHS)
    train = ImageFolder(
        data / "train", timm.data.create_transform(size, is_training=True, scale=(0.7, 1), color_jitter=0.1)
    )
    model = timm.create_model(MODEL, pretrained=True, num_classes=len(train.classes))
    model.to(memory_format=torch.channels_last)
    optimiser = timm.optim.create_optimizer_v2(model, "adamw", lr=2e-3, weight_decay=0.05, fused=True)
    schedule = timm.scheduler.CosineLRScheduler(optimiser, t_initial=1000, warmup_t=50, warmup_lr_init=1e-5)
    loss, start, seen = timm.loss.LabelSmoothingCrossEntropy(0.1), time.monotonic(), 0
    while time.monotonic() - start < seconds:
        for images, labels in DataLoader(train, 32, shuffle=True, drop_last=True):
            if (progress := (time.monotonic() - start) / seconds) >= 1:
                break
            schedule.step(int(1000 * progress))
            optimiser.zero_grad()
            with autocast():
                logits = model(images.contiguous(memory_format=torch.channels_last))
            loss(logits.float(), labels).backward()
            optimiser.step()
            seen += len(labels)
    spent = time.monotonic() - start
    logits, labels = outputs(model, plain_loader(data / "val", size))
    top1 = (logits.argmax(1) == labels).float().mean().item()
    return {"top1": top1, "seconds": spent, "how": f"{size} px, {seen / len(train):.1f} epochs"}


def fastai_fine_tune(data: Path, seconds: float) -> dict:
    """`fine_tune` at the rate of `lr_find`, for the whole epochs that come nearest the budget."""
    from fastai.vision import all as fastai

    size = size_for(data, seconds, EPOCHS)
    loaders = fastai.ImageDataLoaders.from_folder(
        data,
        valid="val",
        bs=32,
        item_tfms=fastai.Resize(size),
        batch_tfms=fastai.aug_transforms(),
        num_workers=0,
    )

    class NoValidation(fastai.Callback):
        def before_validate(self):
            raise fastai.CancelValidException

    class InSixteenBits(torch.nn.Sequential):  # fastai's own mixed precision is for CUDA alone
        def forward(self, images):
            with autocast():
                return super().forward(images.as_subclass(torch.Tensor).to(memory_format=torch.channels_last)).float()

    def new_learner(scratch: str) -> fastai.Learner:
        learner = fastai.vision_learner(loaders, MODEL, metrics=fastai.accuracy, path=scratch)
        learner.model = InSixteenBits(*learner.model).to(memory_format=torch.channels_last)
        return learner

    with tempfile.TemporaryDirectory() as scratch:
        trial, learner = new_learner(scratch), new_learner(scratch)
        with trial.no_bar(), trial.no_logging():
            rate = trial.lr_find(1e-5, 1, num_it=40, show_plot=False).valley
            trial.unfreeze()
            start = time.monotonic()
            trial.fit(1, cbs=[fastai.ShortEpochCallback(8 / len(loaders.train)), NoValidation()])
        epoch_seconds = (time.monotonic() - start) / 8 * len(loaders.train)
        epochs = max(1, round(seconds / epoch_seconds - 0.7))  # the frozen epoch comes first, and is quicker
        start = time.monotonic()
        with learner.no_bar(), learner.no_logging():
            learner.fine_tune(epochs, rate, cbs=[NoValidation()])
            spent, how = time.monotonic() - start, f"{size} px, 1 + {epochs} epochs at {rate:.0e}"
            return {"top1": learner.validate()[1], "seconds": spent, "how": how}


if __name__ == "__main__":
    torch.manual_seed(0)
    run = {"probe": probe, "timm": timm_fine_tune, "fastai": fastai_fine_tune}[sys.argv[1]]
    print(json.dumps(run(Path(sys.argv[2]), float(sys.argv[3]) * 60)))
