"""A Gaussian kernel as explicit features (Nyström's method), so that the linear solver can fit curved boundaries."""

import torch
from torch import Tensor

MAX_LANDMARKS = 2048
_SHARPNESS = 0.75


def similarity(points: Tensor, landmarks: Tensor) -> Tensor:
    """exp(−0.75 · ‖x − z‖²) for points [R, D] and landmarks [M, D] of length 1, as [R, M].

    Points [R, parts, D] get the mean of their parts' kernels.
    """
    points, landmarks = (each.view(len(each), -1, each.shape[-1]).transpose(0, 1) for each in (points, landmarks))
    return (points @ landmarks.mT - 1).mul_(2 * _SHARPNESS).exp_().mean(0)


def landmarks_and_basis(points: Tensor) -> tuple[Tensor, Tensor]:
    """M of the points, and a basis [M, F] for their similarities.

    Inner products of `similarity(x, landmarks) @ basis` equal the kernel, exactly where one side is a landmark.
    """
    landmarks = points[torch.randperm(len(points), generator=torch.Generator().manual_seed(0))[:MAX_LANDMARKS]]
    values, vectors = torch.linalg.eigh(similarity(landmarks, landmarks))
    kept = values > 1e-6 * values.max()  # the rest is rounding error, from landmarks that are nearly the same
    return landmarks, vectors[:, kept] / values[kept].sqrt()
