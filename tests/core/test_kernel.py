import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import normalize

from align_mol.core import kernel


@given(st.integers(0, 1000), st.integers(1, 3), st.integers(4, 40), st.integers(1, 2))
def test_features_give_the_gaussian_kernel_against_the_landmarks(seed, copies, limit, parts):
    """Repeated points make the landmarks' own kernel singular."""
    points = normalize(torch.randn(10, parts, 6, generator=torch.Generator().manual_seed(seed)), dim=2)
    points = points.repeat(copies, 1, 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel, "MAX_LANDMARKS", limit)
        landmarks, basis = kernel.landmarks_and_basis(points)
    assert len(landmarks) == min(limit, len(points))
    left, right = (kernel.similarity(each, landmarks) @ basis for each in (points, landmarks))
    expected = sum((-0.75 * torch.cdist(points[:, n], landmarks[:, n]).square()).exp() for n in range(parts)) / parts
    torch.testing.assert_close(left @ right.T, expected, atol=1e-3, rtol=0)
