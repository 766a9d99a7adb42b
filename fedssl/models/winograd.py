"""3 x 3 convolutions of small maps with fewer multiplications (Lavin and Gray, arXiv 1509.09308).

A row of a map and a row of a kernel are read as polynomials, whose product is their convolution.
Both are evaluated at side + 2 points, multiplied there, and interpolated back. For a map of 8 x 8
that takes 100 products of channel matrices in place of 576. torch has no such kernel for x86.

Maps are H x W x N x C here, so that each of those steps is one matrix product without a copy.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Interpolation loses digits with each further point. At this side the relative error is 1e-4.
LONGEST_SIDE = 8
# Infinity is always the last point.
_POINTS = (0, 1, -1, 2, -0.5, 0.5, -2, 4, -0.25)


class _Transforms(NamedTuple):
    """The matrices that take one axis of a kernel and of a map to the points, and the result back.

    Their shapes are points x 3, points x side, and side x points.
    """

    kernel: np.ndarray
    input: np.ndarray
    output: np.ndarray


def transformed_kernel(weight: Tensor, side: int) -> Tensor:
    """Returns a K x C x 3 x 3 weight as points² x C x K, for maps of this side."""
    along_axis = _transforms(side).kernel
    both_axes = torch.from_numpy(np.kron(along_axis, along_axis))
    taps = weight.permute(2, 3, 1, 0).reshape(9, -1)
    return (both_axes @ taps).view(-1, weight.shape[1], weight.shape[0])


def convolve(maps: Tensor, kernel: Tensor) -> Tensor:
    """Convolves square H x W x N x C maps, bordered with zeros, with a `transformed_kernel`."""
    transforms = _transforms(len(maps))
    at_points = _along_both_axes(transforms.input, maps)
    products = torch.bmm(at_points.flatten(0, 1), kernel).unflatten(0, at_points.shape[:2])
    return _along_both_axes(transforms.output, products)


def _along_both_axes(transform: np.ndarray, maps: Tensor) -> Tensor:
    """Multiplies both the height and the width of H x W x N x C maps by the transform."""
    matrix = torch.from_numpy(transform)
    new_side, old_side = matrix.shape
    down = (matrix @ maps.flatten(1)).view(new_side, old_side, -1)
    across = torch.bmm(matrix.expand(new_side, -1, -1), down)
    return across.view(new_side, new_side, *maps.shape[2:])


@functools.cache
def _transforms(side: int) -> _Transforms:
    points = np.array(_POINTS[: side + 1], dtype=np.float64)

    def evaluation(coefficients: int) -> np.ndarray:
        """At infinity, a polynomial's value is its leading coefficient."""
        powers = np.vander(points, coefficients, increasing=True)
        return np.vstack([powers, np.eye(coefficients)[-1]])

    # A sliding window is the transpose of a product of polynomials. The first and the last input
    # are the border, so their columns drop out.
    of_input = np.linalg.inv(evaluation(side + 2)).T[:, 1:-1]
    matrices = evaluation(3), of_input, evaluation(side).T
    return _Transforms(*(np.ascontiguousarray(matrix, np.float32) for matrix in matrices))
