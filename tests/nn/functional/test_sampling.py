import numpy as np
import pytest
from support.images import assert_like_pytorch
from support.modes import sample

import rabbet.nn.functional as F

pytestmark = pytest.mark.usefixtures("references")


@pytest.mark.parametrize(
    "mode", ["bilinear", "nearest", pytest.param("bicubic", marks=pytest.mark.full)]
)
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("corners", [False, True])
def test_ties_borders_and_far_points_are_pytorchs(mode, padding, corners):
    steps = np.arange(-28, 29, 1) / 8  # which meet centres and edges of pixels exactly
    grid = np.stack([steps, np.roll(steps, 7)], -1)[None, None]
    arrays = [sample((1, 2, 5, 4), "float64"), grid]
    assert_like_pytorch(lambda f, *xs: f.grid_sample(*xs, mode, padding, corners), arrays)


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("size", [(2, 1, 3, 4), (2, 1, 1, 2, 3)])
def test_affine_grids_are_pytorchs(size, corners):
    theta = sample((2, len(size) - 2, len(size) - 1), "float64")
    assert_like_pytorch(lambda f, theta: f.affine_grid(theta, size, corners), [theta])


def test_a_point_outside_reads_zero_beside_an_infinite_pixel():
    assert F.grid_sample(np.full((1, 1, 2, 2), np.inf), np.full((1, 1, 1, 2), 5.0)).item() == 0


@pytest.mark.parametrize(
    ("mode", "read"), [("bilinear", np.nan), ("bicubic", np.nan), ("nearest", 0)]
)
def test_a_nan_in_the_grid_reads_no_pixel(mode, read):
    found = F.grid_sample(np.ones((1, 1, 2, 2)), np.full((1, 1, 1, 2), np.nan), mode)
    np.testing.assert_equal(found.item(), read)


def test_cubic_weights_sum_to_one_far_beyond_the_border():
    image, grid = np.ones((1, 1, 2, 2), np.float32), np.full((1, 1, 1, 2), 1e9, np.float32)
    assert F.grid_sample(image, grid, "bicubic", "border").item() == 1
