"""Which commit of a hub repository the weights come from."""

import re

import huggingface_hub
import pytest

from foveal.nn import dinov2
from foveal.nn.backbones import backbone_named
from foveal.tasks.outline.recurrent import PRESETS


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """`cached(repository, commit)` puts weights in an empty hub cache, as the newest on `main`."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))

    def put(repository, commit):
        folder = tmp_path / f"models--{repository.replace('/', '--')}"
        (snapshot := folder / "snapshots" / commit).mkdir(parents=True)
        (folder / "refs").mkdir(exist_ok=True)
        (folder / "refs/main").write_text(commit)
        (snapshot / "model.safetensors").touch()
        return snapshot / "model.safetensors"

    return put


@pytest.mark.parametrize("name", [*dinov2.VARIANTS, *(preset.backbone for preset in PRESETS.values())])
def test_a_later_upload_does_not_replace_the_weights(name, cached, monkeypatch):
    backbone, downloads = backbone_named(name), []

    def download(repository, file, revision="main"):
        downloads.append(revision)
        return cached(repository, revision)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    later = cached(backbone.repository, "1" * 40)
    assert backbone.weights(None) == backbone.weights(None) != later
    assert len(downloads) == 1 and re.fullmatch("[0-9a-f]{40}", downloads[0])


def test_any_other_model_is_the_newest_in_the_cache(cached):
    backbone = backbone_named("resnet34")
    assert cached(backbone.repository, "1" * 40) == backbone.weights(None)
