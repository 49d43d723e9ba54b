import pytest
import torch
from PIL import Image, ImageDraw, ImageFont

from dtwsr_core.imaging.image_io import from_pillow
from dtwsr_core.imaging.resize import resize_bicubic
from dtwsr_core.inference.transparency import separate_hidden_pixels
from support.dtwsr import get_max_difference_8bit, load_test_image, upscale_with_bundled

SIZE = 40
COLOR = torch.tensor([1.0, 0.85, 0.2]).view(1, 3, 1, 1)
AXIS = torch.arange(float(SIZE))
RADIUS = (AXIS[:, None] - 17.5).hypot(AXIS - 22.5)[None, None]
DISK = (12.5 - RADIUS).clamp(0, 1)
SQUARE = torch.nn.functional.pad(torch.ones(1, 1, SIZE - 12, SIZE - 12), [6] * 4)


def draw_text():
    image = Image.new("RGB", (SIZE, SIZE), "white")
    ImageDraw.Draw(image).text((2, 2), "Ag8\nxWe", "black", ImageFont.load_default(16))
    return from_pillow(image)[None] / 255


HIDDEN_COLORS = {
    "black": lambda: torch.zeros(1, 3, SIZE, SIZE),
    "white": lambda: torch.ones(1, 3, SIZE, SIZE),
    "noise": lambda: torch.rand(1, 3, SIZE, SIZE),
    "photograph": lambda: load_test_image(SIZE, SIZE),
    "text": draw_text,
}
SELECTED_IMAGES = {
    "text": draw_text,
    "line art": lambda: ((RADIUS - 11).abs() - 0.5).clamp(0, 1).expand(-1, 3, -1, -1),
    "photograph": HIDDEN_COLORS["photograph"],
}


@pytest.mark.parametrize("may_be_selection", [False, True])
@pytest.mark.parametrize("alpha", [DISK, SQUARE, 1 - SQUARE], ids=["disk", "square", "frame"])
@pytest.mark.parametrize("hidden", HIDDEN_COLORS)
def test_visible_layer_is_independent_of_hidden_colors(hidden, alpha, may_be_selection):
    colors = COLOR.where(alpha > 0, HIDDEN_COLORS[hidden]())
    layers = separate_hidden_pixels(colors, alpha, may_be_selection=may_be_selection)
    torch.testing.assert_close(layers.visible, COLOR.expand_as(colors))
    assert torch.equal(layers.hidden.expand_as(colors).where(alpha == 0, colors), colors)
    assert (layers.hidden.shape[-1] == 1) == (hidden in ("black", "white"))


@pytest.mark.parametrize("mask", [DISK, 1 - DISK, SQUARE, 1 - SQUARE, 0 * SQUARE])
@pytest.mark.parametrize("image", SELECTED_IMAGES)
def test_selection_is_not_taken_for_transparency(image, mask):
    assert separate_hidden_pixels(SELECTED_IMAGES[image](), mask, may_be_selection=True) is None


def test_selection_that_traces_antialiased_text_is_not_taken_for_transparency():
    text = draw_text()
    for mask in text[:, :1], 1 - text[:, :1], text[:, :1].round(), text[:, :1].floor():
        assert separate_hidden_pixels(text, mask, may_be_selection=True) is None


@pytest.mark.parametrize("image", ["text", "line art"])
def test_selection_that_traces_aliased_strokes_is_not_taken_for_transparency(image):
    strokes = SELECTED_IMAGES[image]().round()
    assert separate_hidden_pixels(strokes, strokes[:, :1], may_be_selection=True) is None


def test_each_image_of_a_batch_is_classified_separately():
    colors = torch.cat([COLOR * SQUARE, draw_text()])
    layers = separate_hidden_pixels(colors, SQUARE.expand(2, -1, -1, -1), may_be_selection=True)
    torch.testing.assert_close(layers.visible[:1], COLOR.expand_as(colors[:1]))
    assert torch.equal(layers.visible[1], colors[1])
    assert torch.equal(layers.hidden, colors)


def test_colors_extend_across_a_wrapped_border():
    colors, alpha = torch.zeros(2, 1, 1, 4, SIZE)
    colors[..., :2], alpha[..., : SIZE // 2] = 1, 1
    assert separate_hidden_pixels(colors, alpha, wrap=(False, True)).visible[0, 0, 0, -1] == 1
    assert separate_hidden_pixels(colors, alpha).visible[0, 0, 0, -1] < 0.5


@pytest.mark.parametrize("alpha", [DISK, SQUARE], ids=["disk", "square"])
@pytest.mark.parametrize("hidden", ["black", "noise"])
def test_upscaled_alpha_is_aligned_with_no_fringe_and_hidden_colors_are_kept(hidden, alpha):
    colors = COLOR.where(alpha > 0, HIDDEN_COLORS[hidden]())
    output = upscale_with_bundled(torch.cat([colors, alpha], 1), 4, detail=0)
    output_colors, output_alpha = output.split(3, dim=1)
    outline = resize_bicubic(alpha, 4 * SIZE, 4 * SIZE) > 0.5
    assert ((output_alpha > 0.5) != outline).sum() < (outline.roll(1, 2) != outline).sum() / 2
    assert get_max_difference_8bit(output_colors.where(output_alpha > 1 / 255, COLOR), COLOR) < 1
    expected = upscale_with_bundled(colors, 4, detail=0)
    assert get_max_difference_8bit(output_colors[..., :8, :], expected[..., :8, :]) < 1


def test_nearly_transparent_pixels_count_as_hidden():
    alpha = SQUARE.clamp_min(1 / 255)
    layers = separate_hidden_pixels(COLOR * SQUARE, alpha)
    torch.testing.assert_close(layers.visible[..., 5, 20], COLOR[..., 0, 0], atol=0.005, rtol=0)
