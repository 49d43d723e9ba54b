import math
import random
from dataclasses import replace

import pytest

from fouriscale_core import FAMILIES, Plan, Schedule, Variant, parse_blocks


@pytest.mark.parametrize(
    ("family", "size", "native", "scale", "hold"),
    [
        ("SD1.5", (1024, 1024), (512, 512), 2, 0.2),
        ("SD1.5", (1280, 1280), (512, 512), 3, 0.2),
        ("SD1.5", (1024, 2048), (512, 512), 4, 0.4),
        ("SD2.1-v", (1536, 1536), (768, 768), 2, 0.2),
        ("SDXL", (2048, 2048), (1024, 1024), 2, 0.4),
        ("SDXL", (2048, 4096), (704, 1408), 3, 0.4),
        ("SDXL", (2688, 1408), (1344, 704), 2, 0.4),
        ("SDXL", (1024, 6144), (512, 2048), 3, 0.4),
    ],
)
def test_sizes_map_to_the_authors_settings(family, size, native, scale, hold):
    plan = Plan(FAMILIES[family], size)
    assert (plan.native_size, plan.scale, plan.schedule.hold_until) == (native, scale, hold)


@pytest.mark.parametrize("native_sizes", [FAMILIES["SDXL"].native_sizes, ((1024, 1024),)])
def test_conditioning_size_has_the_aspect_ratio_and_the_native_area(native_sizes):
    rng, family = random.Random(0), replace(FAMILIES["SDXL"], native_sizes=native_sizes)
    for _ in range(300):
        size = 8 * rng.randint(128, 512), 8 * rng.randint(128, 512)
        height, width = Plan(family, size).conditioning_size
        assert height / width == pytest.approx(size[0] / size[1], rel=0.1)
        assert height * width == pytest.approx(1024**2, rel=0.1)
        assert (height - width) * (size[0] - size[1]) >= 0


def test_whole_multiples_are_conditioned_on_their_training_size():
    family = FAMILIES["SDXL"]
    for height, width in family.native_sizes:
        assert Plan(family, (2 * height, 2 * width)).conditioning_size == (height, width)


def test_padded_size_covers_the_features():
    rng = random.Random(0)
    for _ in range(300):
        size = 8 * rng.randint(8, 1000), 8 * rng.randint(8, 1000)
        plan = Plan(rng.choice(list(FAMILIES.values())), size)
        for level in range(4):
            for side, padded in zip(size, plan.padded(level), strict=True):
                assert padded >= math.ceil(side / 8 / 2**level)


@pytest.mark.parametrize("curve", ["linear", "cosine"])
def test_dilation_falls_from_the_scale_to_one(curve):
    values = [Schedule(0.2, 0.6, curve=curve).dilation(5, step / 100) for step in range(101)]
    assert values == sorted(values, reverse=True)
    assert (values[20], values[40], values[60]) == (5, 3, 1)
    assert values[30] == pytest.approx(4 if curve == "linear" else 3 + 2**0.5)


def test_float_error_does_not_raise_a_dilation():
    dilation = Schedule(0.4, 0.7).dilation(4, 25 / 50)
    assert Variant.of(FAMILIES["SD1.5"], dilation, None, 1, mild=False).dilation == 3


def test_schedule_without_fade_is_a_step_function():
    assert [Schedule(0.5, 0.5).get_strength(p) for p in (0.49, 0.5, 0.51)] == [1, 0, 0]


def test_progress_is_by_noise_level_or_by_steps():
    sampler_sigmas, training_sigmas = [3.0, 1.0, 0.0], [9.0, 5.0, 3.0, 1.0, 0.1]
    assert Schedule().get_progress(3.0, sampler_sigmas, training_sigmas) == 0.5
    assert Schedule(measure="steps").get_progress(3.0, sampler_sigmas, training_sigmas) == 0
    assert Schedule(measure="steps").get_progress(2.0, sampler_sigmas, training_sigmas) == 0.25


@pytest.mark.parametrize("text", ["DB2,MB", " mb  db2\r\n", "[DB2, MB]", '"DB2";\u00a0"MB",'])
def test_block_names_accept_any_case_and_separator(text):
    assert parse_blocks(text, ["DB1", "DB2", "MB", "UB0"]) == ["DB2", "MB"]
