"""Training images and pairs: the split, streaming, crops, degradations and tiles."""

import io
from dataclasses import replace

import pytest
import torch
from PIL import Image

from dtwsr_core.cli import main
from dtwsr_core.imaging.image_io import from_pillow, read_rgb, to_pillow
from dtwsr_core.imaging.resize import resize_bicubic, resize_with_padding
from dtwsr_core.training import dataset, kernels
from dtwsr_core.training.jpeg import JpegSimulator
from dtwsr_core.training.pairs import ImagePool, PairSampler, get_region_size
from dtwsr_core.training.recipe import Recipe
from support.dtwsr import CPU, TINY_CONFIG, load_test_image


def sample_pairs(image, config=TINY_CONFIG, half_scale=False, **changes):
    """Return inputs and targets in 8-bit levels, from one uint8 image."""
    pool = ImagePool(image.flatten(1).T, torch.tensor([0]), torch.tensor([image.shape[1:]]))
    inputs, targets = PairSampler(pool, config, Recipe(**changes), half_scale).sample_batch()
    return 255 * inputs, *(255 * each for each in targets)


def load_bytes(height, width):
    return (255 * load_test_image(height, width)[0]).round().byte()


def get_input_error(inputs, targets):
    return (inputs - resize_bicubic(targets, 12, 12))[..., 2:-2, 2:-2]


@pytest.mark.parametrize("scale", [2, 3, 4, 12])
def test_default_inputs_are_matlab_bicubic(scale):
    config = replace(TINY_CONFIG, scale=scale, levels=1, view=8)
    inputs, targets = sample_pairs(load_bytes(8 * scale, 8 * scale), config)
    assert (inputs - resize_with_padding(targets, 8, 8).clamp(0, 255)).abs().max() < 0.51


@pytest.mark.parametrize(("whole_pictures", "expected_count"), [(False, 8), (True, 2)])
def test_crops_cover_the_symmetries(whole_pictures, expected_count):
    _, targets = sample_pairs(load_bytes(48, 48), batch=100, whole_pictures=whole_pictures)
    assert len(targets.unique(dim=0)) == expected_count


def test_crops_cover_the_image_and_stay_inside_it():
    rows, columns = torch.meshgrid(torch.arange(50), torch.arange(53), indexing="ij")
    _, targets = sample_pairs(torch.stack([rows, columns, rows]).byte(), batch=300)
    corners = targets[:, :2].amin((2, 3)).round()
    assert len(corners.unique(dim=0)) == 3 * 6
    assert (targets[:, :2].amax((2, 3)).round() == corners + 47).all()


@pytest.mark.parametrize(
    ("changes", "size", "expected_slope"),
    [({"shrink_share": 1}, 64, 4), ({"shrink_share": 1}, 63, 3), ({"zoom_share": 1}, 64, 9 / 4)],
)
def test_targets_are_resized_where_the_image_has_room(changes, size, expected_slope):
    ramp = (3 * torch.arange(size)).byte().expand(3, size, size)
    _, targets = sample_pairs(ramp, **changes)
    slopes = (targets.amax((1, 2, 3)) - targets.amin((1, 2, 3))) / 47
    assert slopes.tolist() == pytest.approx([expected_slope] * 32, abs=0.04)


def test_recolored_pairs_show_every_channel_order_and_gray():
    image = torch.tensor([10, 50, 90]).byte().view(3, 1, 1).expand(-1, 48, 48)
    inputs, targets = (x[..., 0, 0] for x in sample_pairs(image, batch=200, recolour_share=1))
    assert torch.equal(inputs, targets)
    assert len(targets.unique(dim=0)) == 6 + 3


@pytest.mark.parametrize(
    ("changes", "minimum", "maximum"),
    [({}, 0.99, 1.01), ({"sharp_share": 1}, 1.015, 1.2), ({"soft_share": 1}, 0.5, 0.85)],
)
def test_kernels_change_the_edge_contrast(changes, minimum, maximum):
    inputs, targets = sample_pairs(load_bytes(112, 112), batch=100, **changes)
    edges, bicubic_edges = (
        x[..., 2:-2, 2:-2].diff() for x in (inputs, resize_bicubic(targets, 12, 12))
    )
    assert minimum < (edges * bicubic_edges).sum() / bicubic_edges.square().sum() < maximum


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_every_kernel_preserves_the_level_and_position(scale):
    matrices = kernels.build_downscaling_matrices(5, scale)
    positions = (torch.arange(matrices.shape[-1]) + 0.5) / scale - kernels.KERNEL_RADIUS
    expected = (torch.arange(5) + 0.5).expand(len(matrices), -1)
    torch.testing.assert_close(matrices @ positions, expected)


def test_half_scale_targets_are_aligned():
    _, targets, halves = sample_pairs(load_bytes(112, 112), half_scale=True, shrink_share=0.5)
    expected = to_pillow(targets[0].round().byte()).resize((24, 24), Image.Resampling.LANCZOS)
    assert (halves[0] - from_pillow(expected))[:, 3:-3, 3:-3].abs().mean() < 0.4


@pytest.mark.parametrize("name", ["jpeg_share", "noise_share"])
def test_a_share_of_inputs_gets_zero_mean_errors(name):
    error = get_input_error(*sample_pairs(load_bytes(112, 112), batch=200, **{name: 0.3}))
    assert (error.abs().mean((1, 2, 3)) > 0.5).float().mean() == pytest.approx(0.3, abs=0.08)
    assert error.mean().abs() < 0.1


@pytest.mark.parametrize("subsampling", ["4:2:0", "4:4:4"])
@pytest.mark.parametrize(("quality", "top", "left"), [(30, 0, 0), (60, 5, 11), (85, 15, 1)])
def test_jpeg_matches_pillow(quality, top, left, subsampling):
    image = load_bytes(64, 80)
    file = io.BytesIO()
    to_pillow(image).save(file, "JPEG", quality=quality, subsampling=subsampling)
    expected = from_pillow(Image.open(file)).float()[:, 16:, 16:]
    arguments = [quality], [subsampling == "4:2:0"], [[top], [left]]
    cropped = image[None, :, top:, left:] / 255
    result = JpegSimulator(CPU).compress_images(cropped, *map(torch.tensor, arguments))
    result = 255 * result[0, :, 16 - top :, 16 - left :].clamp(0, 1)
    difference, damage = ((expected - x).abs().mean() for x in (result, image[:, 16:, 16:]))
    assert difference < min(1, damage / 3)


def test_validation_images_are_held_out(photos):
    paths = sorted(photos.iterdir())
    Image.new("RGB", (47, 200)).save(photos / "narrow.png")
    images = dataset.split_train_validation(sorted(photos.iterdir()), 48, resize_whole=False)
    assert (images.validation_paths, images.training_paths) == (paths[:1], paths[1:])


@pytest.mark.parametrize("is_streamed", [False, True])
def test_pools_hold_the_readable_images(is_streamed, tmp_path, caplog):
    for level, size in enumerate([(60, 60), (48, 200), (150, 90), (60, 60)]):
        Image.new("RGB", size, (level, 10 + level, 20)).save(tmp_path / f"{level}.bmp")
    (tmp_path / "3.bmp").write_bytes((tmp_path / "3.bmp").read_bytes()[:500])
    images = dataset.split_train_validation(sorted(tmp_path.iterdir()), 48, resize_whole=False)
    recipe = Recipe(shrink_share=0.5)
    if is_streamed:
        regions = dataset.RegionDataset(images, 32, get_region_size(TINY_CONFIG, recipe), "seed")
        stream = dataset.ImageStream(regions, CPU, 0, 0)
        stream.load_next_batch()
    pool = stream.pool if is_streamed else dataset.load_image_pool(images, CPU)
    _, [targets] = PairSampler(pool, TINY_CONFIG, recipe).sample_batch()
    colors = (255 * targets).round().movedim(1, -1).flatten(0, 2).unique(dim=0)
    assert colors.tolist() == [[1, 11, 20], [2, 12, 20]]
    assert "3.bmp" in caplog.text


def test_tiles_cover_the_textured_parts_of_each_image(tmp_path, caplog):
    (tmp_path / "in/a").mkdir(parents=True)
    image = torch.randint(256, (3, 64, 100), dtype=torch.uint8)
    image[:, 32:] = 7
    to_pillow(image).save(tmp_path / "in/a/x.png")
    to_pillow(image).resize((200, 128)).save(tmp_path / "in/a/x.bmp")
    to_pillow(image[:, :31]).save(tmp_path / "in/small.png")
    (tmp_path / "in/damaged.jpg").write_text("text")
    command = f"tiles {tmp_path}/in -o {tmp_path}/in/out --size 32 --shorter-side 64".split()
    assert main(command) == 0
    tiles = [read_rgb(path) for path in sorted(tmp_path.glob("in/out/a/x.png.*"))]
    assert torch.equal(torch.stack(tiles), image[:, :32].unfold(2, 32, 34).movedim(2, 0))
    assert 3 <= len(list(tmp_path.glob("in/out/a/x.bmp.*"))) <= 6
    assert "small.png" in caplog.text
    assert "damaged.jpg" in caplog.text
    assert main(command) == 1  # it never mixes into or replaces earlier tiles
