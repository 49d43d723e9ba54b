"""The window geometry and the batched attention, against a loop over single queries."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from fouriscale_core import SharedTokens, TokenLayout, WindowAttention, WindowGrid

CPU = torch.device("cpu")
FREQUENCIES = torch.tensor([[0.3, 0.0, 0.0], [0.0, 0.7, 0.0], [0.0, 0.0, 1.1]])  # (D / 2, axes)


def make_random_grid(generator, max_side):
    size = generator.randint(1, max_side), generator.randint(1, max_side)
    native_size = generator.randint(1, max_side // 2), generator.randint(1, max_side // 2)
    return WindowGrid(size, native_size, (generator.random(), generator.random()))


def get_window_corner(grid, y, x):
    """The paper's formula, for the block that contains (y, x)."""
    corner = []
    for index, length, window, phase in zip(
        (y, x), grid.size, grid.window_size, grid.phase, strict=True
    ):
        block = max(1, window // 2)
        block_start = index - (index + int(phase * block)) % block
        corner.append(min(max(block_start - window // 4, 0), length - window))
    return tuple(corner)


def attend(queries, keys, values, mask):
    heads_first = (tokens.transpose(1, 2) for tokens in (queries, keys, values))
    return F.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(1, 2)


def get_rotations(shifts):
    angles = shifts @ FREQUENCIES.T
    matrices = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1)
    return matrices.unflatten(-1, (2, 2))


def shift_positions(tokens, layout, corner):
    """Return `tokens` with the shared ones moved to `corner`, by complex multiplication."""
    shifted = torch.view_as_complex(tokens.unflatten(-1, (-1, 2)).clone())
    for indices, offset in layout.text, *layout.references:
        angles = FREQUENCIES @ (torch.tensor([0.0, *corner]) + torch.tensor(offset))
        shifted[:, indices.start : indices.stop] *= torch.exp(1j * angles)
    return torch.view_as_real(shifted).flatten(-2)


def attend_query_by_query(grid, layout, queries, keys, values, mask):
    (height, width), (window_height, window_width) = grid.size, grid.window_size
    text = list(layout.text.indices)
    expected = attend(queries, keys, values, mask)
    expected[:, text] = 0
    for position in range(height * width):
        top, left = corner = get_window_corner(grid, *divmod(position, width))
        visible = text + [index for tokens in layout.references for index in tokens.indices]
        visible += [
            start + (top + y) * width + left + x
            for start in layout.frame_starts
            for y in range(window_height)
            for x in range(window_width)
        ]
        window_mask = torch.full_like(mask, -math.inf)
        window_mask[..., visible] = mask[..., visible]
        shifted = (shift_positions(tokens, layout, corner) for tokens in (queries, keys))
        outputs = attend(*shifted, values, window_mask)
        own = [start + position for start in layout.frame_starts if start < queries.shape[1]]
        expected[:, own] = outputs[:, own]
        expected[:, text] += outputs[:, text] / (height * width)
    return expected


@pytest.mark.parametrize("seed", range(30))
def test_blocks_tile_the_grid_and_lie_inside_their_windows(seed):
    grid = make_random_grid(random.Random(seed), 40)
    groups = grid.group_blocks()
    coverage = torch.zeros(grid.size)
    for (height, width), blocks in groups.items():
        for (y, x), (top, left) in blocks:
            coverage[y : y + height, x : x + width] += 1
            assert 0 <= top <= y < y + height <= top + grid.window_size[0] <= grid.size[0]
            assert 0 <= left <= x < x + width <= left + grid.window_size[1] <= grid.size[1]
            assert (top, left) == get_window_corner(grid, y, x)
            assert (top, left) == get_window_corner(grid, y + height - 1, x + width - 1)
    assert (coverage == 1).all()
    assert len(groups) <= 9


def test_window_corners_at_twice_the_native_size():
    [(size, blocks)] = WindowGrid((128, 48), (64, 64)).group_blocks().items()
    assert size == (32, 48)
    assert [block.window_corner for block in blocks] == [(0, 0), (16, 0), (48, 0), (64, 0)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(((0, 4), (2, 2)), "must be positive"), (((4, 4), (2, 2), (1.0, 0.0)), r"in \[0, 1\)")],
)
def test_invalid_grid_is_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        WindowGrid(*arguments)


@pytest.mark.parametrize("seed", range(24))
def test_batched_attention_equals_a_loop_over_queries(seed):
    generator = random.Random(seed)
    torch.manual_seed(seed)
    grid = make_random_grid(generator, 9)
    area, text_count, reference_count = math.prod(grid.size), *generator.choices([0, 3], k=2)
    # Text, the image, a reference of another size, an unused token, and a second frame.
    reference_start = text_count + area
    second_frame_start = reference_start + reference_count + 1
    layout = TokenLayout(
        (text_count, second_frame_start),
        SharedTokens(range(text_count), (1, -2, 3)),
        (SharedTokens(range(reference_start, reference_start + reference_count), (0, 2, 1)),),
    )
    key_count = second_frame_start + area
    query_count = generator.choice([key_count, reference_start])  # fewer with a KV cache
    queries = torch.randn(2, query_count, 4, 6)
    keys, values = torch.randn(2, 2, key_count, generator.choice([2, 4]), 6)
    mask = torch.randn(*(generator.choice([1, size]) for size in (2, 4, query_count)), key_count)

    windows = WindowAttention(grid, layout, query_count, CPU, get_rotations)
    expected = attend_query_by_query(grid, layout, queries, keys, values, mask)
    torch.testing.assert_close(windows(attend, queries, keys, values, mask), expected)


@pytest.mark.parametrize("side", [16, 32, 160])
@pytest.mark.parametrize("phase", [(0.0, 0.0), (0.3, 0.6)])
def test_work_is_linear_in_area_with_a_bounded_call_count(side, phase):
    shapes = []

    def record_shapes(queries, keys, values, mask):
        shapes.append((len(queries), queries.shape[1], keys.shape[1]))
        return queries

    tokens = torch.zeros(1, side**2, 1, 2)
    windows = WindowAttention(WindowGrid((side, side), (8, 8), phase), TokenLayout(), side**2, CPU)
    windows(record_shapes, tokens, tokens, tokens)
    assert sum(map(math.prod, shapes)) == side**2 * 8**2
    assert max(batch_size * key_count for batch_size, _, key_count in shapes) <= side**2
    assert len(shapes) <= 17
