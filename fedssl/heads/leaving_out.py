"""Leave-one-group-out cross-validation of a linear regression, in closed form.

A group is the images of one patient, slide or scene. They are alike, so leaving out a single image
would flatter the head.
"""

from collections.abc import Iterator

import torch
from torch import Tensor


def rows_by_group_size(groups: Tensor) -> Iterator[Tensor]:
    """Yields, for each size of group, a groups x size matrix with the row numbers of those groups.

    Groups of the same size can then be handled in one batched operation.
    """
    _, group_of_row, sizes = groups.unique(return_inverse=True, return_counts=True)
    rows = group_of_row.argsort(stable=True)
    size_of_row = sizes[group_of_row[rows]]
    for size in sizes.unique().tolist():
        yield rows[size_of_row == size].view(-1, size)


def left_out_errors(errors: Tensor, factors: Tensor, weights: Tensor, groups: Tensor) -> Tensor:
    """Returns each row's N x C errors under the regression that is fitted without its group.

    They are (I - H)^-1 times the errors of the full fit, where H is the group's block of the hat
    matrix. For a group of one row, that block is the row's leverage.

    Args:
        errors: The N x C errors of the regression that was fitted on all rows.
        factors: An N x D matrix such that the hat matrix is `factors @ factors.T * weights`.
        weights: How much each row counts in the fit.
        groups: The group of each row.
    """
    left_out = torch.empty_like(errors)
    for rows in rows_by_group_size(groups):
        block, residuals = factors[rows], errors[rows]
        weighted = (block * weights[rows][..., None]).mT
        group_size, width = rows.shape[1], factors.shape[1]
        if group_size <= width:
            left_out[rows] = _solve_identity_minus(block @ weighted, residuals)
        else:  # Woodbury's identity makes the system D x D, however large the group is
            solved = _solve_identity_minus(weighted @ block, weighted @ residuals)
            left_out[rows] = residuals + block @ solved
    return left_out


def shares_within_group(marks: Tensor, groups: Tensor) -> Tensor:
    """Divides each of N x C zeros and ones by the number of ones in its group and column.

    Summing the result over the rows then counts the groups that have a 1 in each column.
    """
    group_of_row = groups.unique(return_inverse=True)[1]
    totals = torch.zeros_like(marks).index_add(0, group_of_row, marks)
    return marks / totals[group_of_row].clamp(min=1)


def _solve_identity_minus(matrices: Tensor, right: Tensor) -> Tensor:
    """Returns (I - matrices)^-1 @ right, kept finite even if the group is all the data there is."""
    identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype)
    if len(identity) == 1:
        return right / (1 - matrices).clamp(min=1e-9)
    return torch.linalg.solve((1 + 1e-9) * identity - matrices, right)
