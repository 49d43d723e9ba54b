"""The authors' settings for each model family."""

from __future__ import annotations

from dataclasses import dataclass, replace

Size = tuple[int, int]


@dataclass(frozen=True)
class Family:
    """The settings of one model family.

    Attributes:
        name: The key in `FAMILIES`.
        native_sizes: The training sizes, (H, W) in pixels, with the square one first.
        floor: The masks' gain at the highest frequencies, from 0 to 1.
        mild_divisor: The strong variant's dilation divided by the mild variant's.
        patches_last_upsampler: Whether the upsampler to the latent's resolution is dilated.
        size_conditioned: Whether the model takes the image size as conditioning.
        short_schedule_area: The largest `Plan.area_ratio` that uses the short schedule.
    """

    name: str
    native_sizes: tuple[Size, ...]
    floor: float = 0.0
    mild_divisor: float = 1.0
    patches_last_upsampler: bool = True
    size_conditioned: bool = False
    short_schedule_area: float = 6.25


# fmt: off
_SDXL_LANDSCAPE = (
    (512, 2048), (512, 1984), (512, 1920), (512, 1856), (576, 1792), (576, 1728), (576, 1664),
    (640, 1600), (640, 1536), (704, 1472), (704, 1408), (704, 1344), (768, 1344), (768, 1280),
    (832, 1216), (832, 1152), (896, 1152), (896, 1088), (960, 1088), (960, 1024),
)
# fmt: on
_SD15 = Family("SD1.5", ((512, 512),))

FAMILIES = {
    family.name: family
    for family in (
        _SD15,
        replace(_SD15, name="SD2.1-base"),
        replace(_SD15, name="SD2.1-v", native_sizes=((768, 768),)),
        Family(
            "SDXL",
            (
                (1024, 1024),
                *_SDXL_LANDSCAPE,
                *((width, height) for height, width in _SDXL_LANDSCAPE),
            ),
            floor=0.6,
            mild_divisor=1.5,
            patches_last_upsampler=False,
            size_conditioned=True,
            short_schedule_area=0,
        ),
    )
}
