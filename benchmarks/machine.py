"""The machine that a figure was measured on."""

import platform
from pathlib import Path

import torch


def describe() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    cpu = fields.get("model name", platform.processor())
    family = f" (family {fields['cpu family']}, model {fields['model']})" if "cpu family" in fields else ""
    bf16 = "native bf16" if torch.cpu._is_avx512_bf16_supported() else "no native bf16"
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return f"{cpu}{family}, {torch.get_num_threads()} threads, {bf16}{gpu}, torch {torch.__version__}"
