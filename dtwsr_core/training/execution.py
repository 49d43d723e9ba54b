"""How iterations execute: the device, precision, compilation, CUDA graphs and processes."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)
Function = TypeVar("Function", bound=Callable[..., Any])

# These compile the functions, select cuDNN's algorithms and create the optimizers' state.
CALLS_BEFORE_CAPTURE = 3


@dataclass(frozen=True)
class Backend:
    """One process's device and execution mode."""

    device: torch.device
    bf16: bool = False
    compile: bool = False
    rank: int = 0
    world_size: int = 1

    @property
    def uses_cuda_graph(self) -> bool:
        return self.compile and self.device.type == "cuda" and self.world_size == 1

    def move_module(self, module: Module) -> Module:
        module.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return module

    def enable_autocast(self) -> torch.autocast:
        # Cached casts of weights cannot be captured in a CUDA graph.
        return torch.autocast(self.device.type, torch.bfloat16, self.bf16, cache_enabled=False)

    def compile_function(self, function: Function) -> Function:
        return cast(Function, torch.compile(function, dynamic=False)) if self.compile else function

    def average_gradients(self, module: nn.Module) -> None:
        """Replace the gradients of `module` by their mean over the processes."""
        if self.world_size == 1:
            return
        gradients = [each.grad for each in module.parameters() if each.grad is not None]
        flat = torch.cat([gradient.flatten() for gradient in gradients]) / self.world_size
        dist.all_reduce(flat)
        means = flat.split([gradient.numel() for gradient in gradients])
        for gradient, mean in zip(gradients, means, strict=True):
            gradient.copy_(mean.view(gradient.shape))

    def broadcast_values(self, values: list[float]) -> list[float]:
        """Return the `values` of rank 0, so that all processes take the same decisions."""
        if self.world_size == 1:
            return values
        tensor = torch.tensor(values, device=self.device)
        dist.broadcast(tensor, src=0)
        return tensor.tolist()


@contextmanager
def start_backend(backend: Backend) -> Iterator[Backend]:
    """Yield `backend` with this process's rank and device, alone or under torchrun."""
    is_distributed = dist.is_available() and dist.is_torchelastic_launched()
    if backend.device.type == "cuda":
        if is_distributed:
            backend = replace(backend, device=torch.device("cuda", int(os.environ["LOCAL_RANK"])))
        torch.cuda.set_device(backend.device.index or 0)
        torch.backends.cudnn.benchmark = True
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # no upcast to float32
        # AdamW warns of the direct calls that precede a capture.
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
    if not is_distributed:
        yield backend
        return
    dist.init_process_group("nccl" if backend.device.type == "cuda" else "gloo")
    try:
        yield replace(backend, rank=dist.get_rank(), world_size=dist.get_world_size())
    finally:
        dist.destroy_process_group()


class CudaGraphRunner:
    """Calls `function` directly a few times, then replays a CUDA graph of it.

    Every call has the effect of one call of `function`, which must not synchronize with the host
    and must read whatever varies from tensors that are updated in place. Replays draw from the
    default generator's current seed, and overwrite the tensor that they return.
    """

    def __init__(self, function: Callable[[], Tensor]) -> None:
        self.function, self.call_count = function, 0
        self.stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def __call__(self) -> Tensor:
        self.call_count += 1
        if self.call_count <= CALLS_BEFORE_CAPTURE:
            # Autograd ties gradient accumulation to a stream, so use that of the capture.
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.output = self.function()
            self.stream.synchronize()
            return self.output
        if self.call_count == CALLS_BEFORE_CAPTURE + 1:
            # In the default mode, a data loader's pinning thread would invalidate the capture.
            with torch.cuda.graph(
                self.graph, stream=self.stream, capture_error_mode="thread_local"
            ):
                self.output = self.function()
        self.graph.replay()
        return self.output
