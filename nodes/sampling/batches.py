"""The arguments of a model call, and operations on the batch dimension of nested inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

from torch import Tensor

Options = dict[str, Any]
BatchTransform = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class ModelCall:
    """A call inside an APPLY_MODEL or a DIFFUSION_MODEL wrapper.

    Both take five inputs, of which the first is the latent (rows, C, H, W), and then the
    transformer options. The rows are one equal-sized chunk for each item of "cond_or_uncond".
    """

    executor: Any
    inputs: tuple[Any, ...]
    options: Options
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def from_arguments(cls, executor: Any, *args: Any, **kwargs: Any) -> ModelCall:
        return cls(executor, args[:5], args[5], args[6:], kwargs)

    @property
    def latent(self) -> Tensor:
        latent: Tensor = self.inputs[0]
        return latent

    def map_inputs(self, transform: BatchTransform) -> ModelCall:
        """Return the call with `transform` applied to its batches, in new lists and dicts."""
        inputs, kwargs = map_batches(transform, len(self.latent), (self.inputs, self.kwargs))
        return replace(self, inputs=inputs, kwargs=kwargs)

    def update_options(self, changes: Options) -> ModelCall:
        return replace(self, options=self.options | changes)

    def split_tiles(self) -> list[ModelCall]:
        """Return one call for each of ComfyUI's batches that this call concatenates.

        TiledDiffusion stacks several tiles, each with every chunk, and leaves the options as they
        were. A wrapper that enlarges each chunk instead is told apart by its prompt embeddings.

        Raises:
            ValueError: A wrapper passed on only some chunks, so their roles are unknown.
        """
        chunk_count, row_count = len(self.options["cond_or_uncond"]), len(self.latent)
        batch_size = chunk_count * len(self.options["sigmas"])
        if row_count % chunk_count or (
            chunk_count > 1
            and row_count < batch_size
            and self._repeats_prompts(row_count // chunk_count)
        ):
            raise ValueError(
                f"FouriScale Model Patch got {row_count} of {batch_size} rows for {chunk_count} "
                "conds: another node's model wrapper split the batch without updating "
                "cond_or_uncond. Bypass one of the two nodes."
            )
        if (
            row_count == batch_size
            or row_count % batch_size
            or not self._repeats_prompts(batch_size)
        ):
            return [self]
        starts = range(0, row_count, batch_size)
        return [self.map_inputs(itemgetter(slice(start, start + batch_size))) for start in starts]

    def _repeats_prompts(self, period: int) -> bool:
        """Return whether the prompt embeddings, the only 3-D input, repeat every `period` rows."""
        embeddings = [item for item in self.inputs if isinstance(item, Tensor) and item.ndim == 3]
        return all(item[:-period].equal(item[period:]) for item in embeddings)

    def execute(self) -> Tensor:
        output: Tensor = self.executor(*self.inputs, self.options, *self.args, **self.kwargs)
        return output


def map_batches(transform: BatchTransform, row_count: int, value: Any) -> Any:
    """Apply `transform` to each tensor with `row_count` rows in nested lists, tuples and dicts."""
    if isinstance(value, Tensor):
        return transform(value) if value.ndim and len(value) == row_count else value
    if type(value) in (list, tuple):
        return type(value)(map_batches(transform, row_count, item) for item in value)
    if type(value) is dict:
        return {key: map_batches(transform, row_count, item) for key, item in value.items()}
    return value
