"""Two binary tasks in the plane. Each is linear (H), but their supports differ, so trade-offs need polynomials (G)."""

import torch
from matplotlib.figure import Figure
from sklearn.preprocessing import PolynomialFeatures
from torch import Tensor

from align_mol.core.divergences import kl
from align_mol.core.minimize import minimize
from align_mol.core.scalarization import scalarize

LABELED, UNLABELED = 25, 300
CENTRES = torch.tensor([[-0.4, 0.0], [0.4, 0.0]]).double()  # of two squares of side 1.2, which overlap by a third
NORMALS = torch.tensor([[-5.0, 5.0], [5.0, 5.0]]).double()
SURE = 20.0  # the log-odds that stand for a hard label
RIDGES = 1e-1, 1e-2, 3e-3, 1e-3, 1e-4
METHODS = "ERM in H", "ERM in G", "PL-MOL"

Data = list[tuple[Tensor, Tensor]]  # for each task, points and their target log-odds


def draw(count: int) -> Data:
    offsets = 1.2 * torch.rand(2, count, 2).double() - 0.6
    return [
        (centre + offset, offset @ normal) for centre, normal, offset in zip(CENTRES, NORMALS, offsets, strict=True)
    ]


def features(points: Tensor, degree: int) -> Tensor:
    return torch.tensor(PolynomialFeatures(degree).fit_transform(points))


def risks(theta: Tensor, data: Data) -> Tensor:
    return torch.stack([kl(target, inputs @ theta).mean() for inputs, target in data])


def fit(data: Data, weights: Tensor, ridge: float) -> Tensor:
    start = torch.zeros(data[0][0].shape[1]).double()
    return minimize(lambda t: scalarize("linear", weights, risks(t, data)) + ridge * t[1:].square().sum(), start, 60)


def problem(method: str, seed: int, ridge: float) -> tuple[int, Data, float]:
    """The degree, data and ridge of a method's last fit. PL-MOL spends `ridge` on its first stage."""
    torch.manual_seed(seed)
    labeled = [(x, torch.where(torch.rand(len(x)) < odds.sigmoid(), SURE, -SURE).double()) for x, odds in draw(LABELED)]
    degree, data = 1 if method == METHODS[0] else 5, labeled
    if method == METHODS[2]:
        small = [fit([(features(x, 1), y)], torch.ones(1), ridge) for x, y in labeled]
        data, ridge = [(x, features(x, 1) @ h) for (x, _), h in zip(draw(UNLABELED), small, strict=True)], 1e-5
    return degree, [(features(x, degree), y) for x, y in data], ridge


def front(method: str, seed: int, ridge: float, shares: list[float]) -> tuple[list[Tensor], Tensor, Tensor]:
    """For each weight on the first task: the fit, its risks on its own data, and its true risks."""
    degree, data, ridge = problem(method, seed, ridge)
    test = [(features(x, degree), odds) for x, odds in draw(4000)]
    fits = [fit(data, torch.tensor([share, 1 - share]), ridge) for share in shares]
    return fits, *(torch.stack([risks(theta, some) for theta in fits]) for some in (data, test))


def run(figure: Figure, repeats: int) -> dict[str, float]:
    *maps, fronts = figure.subplots(1, 4)
    shares, found = [0.05, 0.15, 0.3, 0.4, 0.5, 0.6, 0.7, 0.85, 0.95], {}
    grid = torch.cartesian_prod(torch.linspace(-1, 1, 100), torch.linspace(-0.6, 0.6, 60)).double()
    for axes, method in zip(maps, METHODS, strict=True):
        # Each method's ridge is tuned on draws of its own.
        ridge = min(RIDGES, key=lambda r: sum(front(method, -1 - n, r, [0.5])[2].sum() for n in range(5)))
        runs = [front(method, seed, ridge, shares) for seed in range(repeats)]
        mean = torch.stack([true for _, _, true in runs]).mean(0)
        (line,) = fronts.plot(*mean.T, ".-", label=method)
        found[f"{method}, risk at equal weights"] = float(mean[shares.index(0.5)].mean())
        if method == METHODS[2]:
            worst = [[scalarize("tchebycheff", torch.ones(2), point) for point in own] for _, own, _ in runs]
            min_max = torch.stack(
                [run[2][index] for run, index in zip(runs, torch.tensor(worst).argmin(1), strict=True)]
            )
            fronts.plot(*min_max.mean(0), "*", markersize=14, color=line.get_color(), label="its min-max point")
        theta = runs[0][0][shares.index(0.5)]
        odds = features(grid, 1 if len(theta) == 3 else 5) @ theta
        axes.contourf(*grid.T.view(2, 100, 60), odds.view(100, 60), [-1e9, 0, 1e9], colors=["#fbe3d6", "#dbe9f6"])
        for (inputs, labels), centre, marker in zip(problem(METHODS[0], 0, 0)[1], CENTRES, "o^", strict=True):
            axes.scatter(*inputs[:, 1:].T, c=["C0" if y > 0 else "C1" for y in labels], marker=marker, s=14)
            axes.plot(centre[0] + torch.tensor([-0.6, 0.6]), -centre[0].sign() * torch.tensor([-0.6, 0.6]), "k:")
        axes.set(title=f"{method}, equal weights", xticks=[], yticks=[])
    fronts.set(xlabel="Excess risk, task 1", ylabel="Excess risk, task 2", xlim=(0, 0.5), ylim=(0, 0.5))
    fronts.legend(frameon=False)
    return found
