"""The RAM check, and where and how much memory a job uses."""

from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.measure import measure_flops_and_memory
from dtwsr_core import DTWSR, Compute, get_available_ram_bytes, upscale
from dtwsr_core.inference import memory, tiled
from support.dtwsr import TINY_CONFIG, upscale_with_bundled

UNLIMITED_V1 = 2**63 - 4096


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 3, 9000, 9000), "1,296 megapixels, and the limit is 1,074"),
        ((10**5, 3, 2048, 2048), r"needs 80,5\d\d.\d GB of RAM"),
    ],
)
def test_oversized_job_is_rejected_before_inference(shape, message):
    with pytest.raises(ValueError, match=message):
        upscale_with_bundled(torch.zeros(1).expand(shape), progress=pytest.fail)


def make_cgroup_v2(directory, limit, usage):
    return {
        f"{directory}/memory.max": f"{limit}\n",
        f"{directory}/memory.current": f"{usage}\n",
        f"{directory}/memory.stat": "anon 5\ninactive_file 100\n",
    }


def make_cgroup_v1(limit, usage):
    return {
        "memory/memory.limit_in_bytes": f"{limit}\n",
        "memory/memory.usage_in_bytes": f"{usage}\n",
        "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 100\n",
    }


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", make_cgroup_v2(".", 2000, 700), 1400),
        ("0::/", make_cgroup_v2(".", "max", 700), 9000),
        ("0::/a/b", make_cgroup_v2("a/b", 5000, 0) | make_cgroup_v2("a", 1000, 700), 400),
        ("5:cpu,cpuacct:/x\n4:memory:/docker/unmounted", make_cgroup_v1(2000, 700), 1400),
        ("4:memory:/", make_cgroup_v1(UNLIMITED_V1, 700), 9000),
        (None, {}, 9000),
    ],
)
def test_available_ram_honors_cgroup_limits(membership, files, expected, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    if membership:
        (tmp_path / "cgroup").write_text(f"{membership}\n")
    monkeypatch.setattr(memory, "PROCESS_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=9000))
    assert get_available_ram_bytes() == expected


class TransferRecorder(TorchDispatchMode):
    """Treats the meta device as an accelerator whose values all read as `value`."""

    def __init__(self, value):
        super().__init__()
        self.value, self.max_cpu_elements, self.download_sizes = value, 0, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, aten = kwargs or {}, torch.ops.aten
        if op is aten.copy_.default and args[0].is_cpu and args[1].is_meta:
            self.download_sizes.append(args[0].numel())
            return args[0]
        if op is aten._to_copy.default and args[0].is_meta and str(kwargs.get("device")) == "cpu":
            self.download_sizes.append(args[0].numel())
            return torch.full(args[0].shape, self.value)
        result = op(*args, **kwargs)
        is_upload = op is aten._to_copy.default and result.is_meta
        if not (op.is_view or is_upload or op is aten.empty.memory_format):
            tensors = [x for x in tree_leaves((args, result)) if torch.is_tensor(x) and x.is_cpu]
            self.max_cpu_elements = max([self.max_cpu_elements, *(x.numel() for x in tensors)])
        return result


@pytest.mark.parametrize(("scale", "value"), [(4, 0.5), (3, 6.0), (5, 0.5)])
def test_cpu_only_copies_each_output_pixel_once_if_the_model_is_on_a_device(
    scale, value, monkeypatch
):
    """Any other read of a device value, which would synchronize a GPU, raises on `meta`."""
    monkeypatch.setattr(tiled, "NOISE_PERIOD", 32)  # the noise has a constant size
    model, images = DTWSR(TINY_CONFIG).requires_grad_(False).to("meta"), torch.rand(1, 3, 160, 160)
    with TransferRecorder(value) as recorder:
        result = upscale(images, scale, [model], compute=Compute(tile=128 * (1 + scale // 5)))
    extrema_size, *block_sizes = recorder.download_sizes
    assert extrema_size == 2
    assert len(block_sizes) > 1
    assert sum(block_sizes) == result.numel()
    assert recorder.max_cpu_elements < 160 * 160


@pytest.mark.parametrize("scale", [3, 4])
@pytest.mark.parametrize("large_shape", [(1, 3, 704, 816), (8, 3, 256, 256)])
def test_memory_above_the_output_does_not_grow_with_the_job(large_shape, scale, monkeypatch):
    def run_stub_model(model, inputs, *_, **__):
        features = torch.empty(inputs[:, 0].numel() * 1000)  # a fraction of a real model's
        return F.interpolate(inputs, scale_factor=4)[None] + 0 * len(features)

    def measure_overhead(shape):
        images, models = torch.rand(shape), [DTWSR(TINY_CONFIG)]
        _, peak = measure_flops_and_memory(
            lambda: upscale(images, scale, models, detail=0, compute=Compute(tile=144))
        )
        return peak - images.nbytes * scale**2

    monkeypatch.setattr(tiled, "sample_images", run_stub_model)
    assert measure_overhead(large_shape) < 1.15 * measure_overhead((1, 3, 256, 256))
