"""The cores. ComfyUI loads the pack under any name, so imports are relative, except for mypy."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import dtwsr_core as dtwsr
    import fouriscale_core as fouriscale
else:
    from .. import dtwsr_core as dtwsr
    from .. import fouriscale_core as fouriscale

__all__ = ["dtwsr", "fouriscale"]
