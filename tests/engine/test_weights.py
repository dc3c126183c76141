"""Damaged weights are refused."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import foveal
from foveal.engine.weights import read_weights, warm_start, write_weights


def test_a_change_to_any_byte_is_refused(tmp_path):
    write_weights(path := tmp_path / "model.safetensors", model := nn.Linear(2, 2))
    torch.testing.assert_close(read_weights(path), dict(model.state_dict()), rtol=0, atol=0)
    whole = path.read_bytes()
    for at, byte in enumerate(whole):
        for other in {byte ^ 1, byte ^ 0x20, byte ^ 0xFF, ord("\t"), ord('"')} - {byte}:
            path.write_bytes(whole[:at] + bytes([other]) + whole[at + 1 :])
            with pytest.raises(foveal.UsageError, match=r"model\.safetensors is damaged"):
                read_weights(path)


def test_equal_weights_give_equal_and_ordinary_files(tmp_path):
    model = nn.ModuleDict({"größe": nn.BatchNorm1d(3), "b": nn.Linear(3, 1).half()})
    for number in range(10):
        write_weights(tmp_path / f"{number}.safetensors", model)
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1
    torch.testing.assert_close(load_file(tmp_path / "0.safetensors"), dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_run_without_a_checksum_is_refused_if_a_weight_is_not_finite(stored_model, value):
    run, weights = stored_model("classify")
    model = foveal.load(run, "cpu").predictor.network.module
    weights[name := next(iter(weights))].view(-1)[0] = value
    save_file(weights, run / "model.safetensors", {"foveal_format": "1"})
    for use in (lambda: foveal.load(run, "cpu"), lambda: warm_start(model, run, lambda _, stored: stored)):
        with pytest.raises(foveal.UsageError, match=f"not finite in {name}"):
            use()


def test_a_mask_of_infinities_is_no_damage(tmp_path):
    model = nn.Linear(2, 2)
    model.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(3))
    write_weights(tmp_path / "model.safetensors", model)
    assert warm_start(model, tmp_path, lambda _, stored: stored) == "Loaded 3 tensors."
