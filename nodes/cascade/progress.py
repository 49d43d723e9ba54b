"""One progress bar over several ComfyUI operations that each create their own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import comfy.utils
from comfy.model_management import throw_exception_if_processing_interrupted

from ..sampling.override import override_attribute

RESOLUTION = 1000


class SectionedProgressBar:
    """A bar that is divided into consecutive sections, in proportion to their weights.

    A bar that is created inside another bar's section subdivides that section.
    """

    def __init__(self, total_weight: float) -> None:
        self._bar = comfy.utils.ProgressBar(RESOLUTION)
        self._total_weight = total_weight
        self._completed_weight = 0.0

    @contextmanager
    def run_section(self, weight: float) -> Iterator[None]:
        """Map every `ProgressBar` that is created in the context onto the next section.

        Raises:
            InterruptProcessingException: The user canceled the job.
        """

        def report_progress(value: float, total: float, preview: Any = None, **_: Any) -> None:
            throw_exception_if_processing_interrupted()
            position = (self._completed_weight + weight * value / total) / self._total_weight
            # A tiled operation restarts its bar after an out-of-memory error.
            self._bar.update_absolute(
                max(round(RESOLUTION * position), self._bar.current), preview=preview
            )

        report_progress(0, 1)
        with override_attribute(comfy.utils, "PROGRESS_BAR_HOOK", report_progress):
            yield
        report_progress(1, 1)
        self._completed_weight += weight
