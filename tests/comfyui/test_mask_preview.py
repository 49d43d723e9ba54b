import pytest
import torch

from support.dtwsr import load_test_image
from testbed.comfyui import execute_node
from testbed.reference import make_axis_mask


@pytest.mark.parametrize(
    ("family", "downscale_factor", "floor"), [("SD1.5", 4, 0.0), ("SDXL", 2, 0.6)]
)
def test_mask_matches_the_reference(family, downscale_factor, floor):
    _, mask = execute_node("LowPassMaskPreview", family=family, width=2048, height=2048)
    profile = make_axis_mask(128, downscale_factor, floor, mild=False)
    torch.testing.assert_close(mask[0, 64], (profile + profile.flip(0).roll(1)) / 2)


def test_passband_widens_as_the_schedule_fades():
    schedule = execute_node("FouriScaleScheduler", hold_until=0.1, end_at=0.3)
    means = [
        execute_node("LowPassMaskPreview", schedule=schedule, progress=p)[1].mean()
        for p in (0.1, 0.2, 0.3)
    ]
    assert means[0] < means[1] < means[2] == 1


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("size", [(64, 64), (1080, 1920), (512, 8192)])
def test_image_input_adds_a_row(size, channels):
    image = load_test_image(30, 40).movedim(1, -1).repeat(2, 1, 1, 2)[..., :channels]
    baseline, _ = execute_node("LowPassMaskPreview", height=size[0], width=size[1])
    preview, _ = execute_node("LowPassMaskPreview", height=size[0], width=size[1], image=image)
    assert torch.equal(preview[:, : baseline.shape[1]], baseline)
    assert preview[:, baseline.shape[1] :].std() > 0.02
