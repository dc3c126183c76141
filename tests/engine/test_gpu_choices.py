"""What is chosen for a GPU, with PyTorch's answers about the hardware stood in for."""

import collections
import types

import onnxruntime
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from toy import Toy, fit

import foveal
from foveal.engine import hardware
from foveal.engine.hardware import Hardware, choose_device
from foveal.nn.inference import TorchNetwork
from foveal.predict.onnx import OnnxNetwork

BUILT = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100"]


@pytest.fixture
def gpus(monkeypatch):
    """`gpus(capabilities)` puts such GPUs in the machine."""

    def install(capabilities, built=BUILT):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
        monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)

    return install


@pytest.mark.parametrize(
    ("capabilities", "built", "expected"),
    [
        ([(6, 1)], BUILT, "cpu"),
        ([(7, 0)], BUILT, "cpu"),
        ([(12, 0)], BUILT, "cpu"),
        ([(8, 9)], BUILT, "cuda:0"),
        ([(10, 3)], BUILT, "cuda:0"),
        ([(12, 0)], [*BUILT, "compute_100"], "cuda:0"),
        ([(6, 1), (9, 0)], BUILT, "cuda:1"),
        ([(9, 4)], ["gfx90a", "gfx942"], "cuda:0"),
    ],
)
def test_auto_takes_only_a_gpu_that_pytorch_has_kernels_for(gpus, capabilities, built, expected):
    gpus(capabilities, built)
    assert str(choose_device("auto")) == expected


def test_a_gpu_without_kernels_is_refused_by_name(gpus):
    gpus([(6, 1)])
    with pytest.raises(foveal.UsageError, match=r"sm_61.*sm_75.*--device cpu"):
        choose_device("cuda")


def test_fp32_on_cuda_is_not_tf32(gpus, monkeypatch):
    gpus([(8, 0)])
    Hardware.set_up(foveal.TrainConfig(out="unused", precision="fp32"))
    assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda content, options, providers: dict(providers[:1]))
    assert OnnxNetwork(b"", "auto").session["CUDAExecutionProvider"]["use_tf32"] == 0


def test_under_torchrun_an_exported_file_takes_the_gpu_of_its_rank(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda content, options, providers: dict(providers[:1]))
    assert OnnxNetwork(b"", "auto").session["CUDAExecutionProvider"]["device_id"] == 2


def test_cuda_without_onnxruntime_gpu_gives_the_steps_that_install_it(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(foveal.UsageError, match="uninstall onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"):
        OnnxNetwork(b"", "cuda")


def test_a_prediction_on_cuda_is_not_tf32_and_leaves_the_program_s_choice(monkeypatch):
    def precisions():
        return torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.rnn.fp32_precision

    during = []
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr(TorchNetwork, "device", torch.device("cuda"))
    TorchNetwork(types.SimpleNamespace(infer=lambda: during.extend(precisions()) or ()))()
    assert during == ["ieee", "ieee"]
    assert precisions() == ("tf32", "tf32") and torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(("gibibytes", "is_large"), [(7.8, False), (10, False), (10.57, True), (10.8, True)])
def test_an_11_gb_card_is_in_its_tier(monkeypatch, gibibytes, is_large):
    card = types.SimpleNamespace(total_memory=int(gibibytes * 2**30))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    assert Hardware(torch.device("cuda")).is_large == is_large


def test_batch_norm_on_mps_gets_contiguous_inputs(monkeypatch):
    class OnMps(torch.Tensor):
        is_mps = True

    class Layout(nn.BatchNorm2d):
        def forward(self, maps):
            return maps.is_contiguous()

    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(nn.modules.module, "_global_forward_pre_hooks", collections.OrderedDict())
    monkeypatch.setattr(hardware, "_guard_layouts_on_mps", hardware._guard_layouts_on_mps.__wrapped__)
    Hardware.set_up(foveal.TrainConfig(out="unused", device="mps"))
    maps = torch.zeros(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    assert Layout(3)(maps.as_subclass(OnMps))
    assert not Layout(3)(maps)


@pytest.fixture
def determinism_undone(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    yield
    torch.use_deterministic_algorithms(False)


def test_deterministic_backward_passes_do_more_than_warn(tmp_path, determinism_undone):
    modes = []

    class Watching(Toy):
        def loss(self, model, batch):
            loss = super().loss(model, batch)
            loss.register_hook(lambda _: modes.append(torch.get_deterministic_debug_mode()))
            return loss

    fit(tmp_path, Watching(val_samples=0), steps=2, deterministic=True)
    assert modes == [2, 2]  # PyTorch's number for "error"
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("in_training", [True, False])
def test_an_operation_without_a_deterministic_kernel_is_refused(tmp_path, determinism_undone, in_training):
    class Putting(Toy):
        def loss(self, model, batch):
            if model.training == in_training:
                torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))
            return super().loss(model, batch)

    with pytest.raises(foveal.UsageError, match=r"--deterministic.* put_"):
        fit(tmp_path, Putting(), steps=2, deterministic=True)


def test_the_pixel_loss_has_deterministic_kernels_on_cuda(shapes, tmp_path, determinism_undone):
    reductions = set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments, options=None):
            if operation is torch.ops.aten.nll_loss2d_backward.default:
                reductions.add(arguments[4])
            return operation(*arguments, **options or {})

    settings = {"model": "test_resnet", "pretrained": False, "size": 32, "flip": False, "val_samples": 1}
    with Watching():
        foveal.train("segment", shapes, out=tmp_path, steps=1, device="cpu", deterministic=True, **settings)
    assert reductions == {0}  # none: on CUDA, PyTorch refuses the forward pass of a sum or a mean
