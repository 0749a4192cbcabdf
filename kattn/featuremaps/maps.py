"""Feature maps for ordinary kernel methods: Φ(x)·Φ(y) ≈ k(x, y)."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from kattn.approx import kernels
from kattn.approx.kmeans import kmeans
from kattn.approx.landmarks import CHOICES, Kernel, pick
from kattn.approx.projections import PROJECTIONS, draw_projections
from kattn.approx.segments import Segments
from kattn.approx.solves import regularised_inverse
from kattn.checks import require_integer
from kattn.featuremaps.mapping import KernelMap, as_rows
from kattn.ops.groups import group_means
from kattn.ops.linear import linear

_CANDIDATES = 16  # rows for each landmark that the landmarks are chosen among
_LEARNING_STEPS = 60
_MOST_COMPONENTS, _MOST_FREQUENCY_ENTRIES = 2**20, 2**30
_MOST_LANDMARKS = 2**14  # the solve is cubic in them


@dataclass(eq=False)
class RandomFourierFeatures(KernelMap):
    """Rahimi and Recht 2007: k(x, y) = E cos(w·(x - y)), for w drawn from the kernel's spectrum.

    Args:
        n_components: The output's width.
        kernel: "rbf", "laplacian", "matern" or "cauchy".
        gamma: The kernel's inverse width, or "scale" to take it from the data's variance.
        projection: "orthogonal", "gaussian", "sobol" or "fastfood".
        form: "pairs" gives the sine and cosine of each w·x; "phases" gives cos(w·x + b), with more variance.
        nu: Matérn's order: 0.5, 1.5 or 2.5.
        frequencies: [count, d], in place of a draw. They set the width.
        phases: [count], in place of a draw. They imply the "phases" form.
    """

    n_components: int = 100
    kernel: str = "rbf"
    gamma: float | str = "scale"
    seed: int = 0
    _: KW_ONLY
    projection: str = "orthogonal"
    form: str = "pairs"
    nu: float = 1.5
    frequencies: Any = None
    phases: Any = None

    def partial_fit(self, x: Any, y: Any = None) -> Self:
        """For a stream. The map needs only the width and `gamma`, so the first batch settles it."""
        return self if hasattr(self, "tensors_") else self.fit(x)

    def _fit(self, x: Any) -> dict[str, Tensor]:
        self._require_choice("kernel", kernels.SHIFT_INVARIANT)
        self._require_choice("projection", PROJECTIONS)
        self._require_choice("form", ("pairs", "phases"))
        paired, width, seed = self.form == "pairs" and self.phases is None, int(self.n_components), int(self.seed)
        if self.frequencies is None:
            require_integer("n_components", width, 1, _MOST_COMPONENTS)
            require_integer("n_components × columns", width * x.shape[1], 1, _MOST_FREQUENCY_ENTRIES)
            normal = draw_projections(self.projection, -(-width // 2) if paired else width, x.shape[1], seed)
            frequencies = kernels.spectrum(self.kernel, normal.double(), self.gamma_, self.nu, seed)
        else:
            frequencies = _given("frequencies", self.frequencies, x.shape[1])
            width = len(frequencies) * (2 if paired else 1)
        # An odd width in pairs ends with one cosine, which needs a phase like those of the other form.
        lone = width % 2 if paired else width
        phases = torch.from_numpy(np.random.default_rng([seed, 2]).uniform(0, 2 * math.pi, lone))
        if self.phases is not None and len(phases := _given("phases", self.phases, 1)[:, 0]) != width:
            raise ValueError(f"there are {width} frequencies, but {len(phases)} phases")
        return {"frequencies": frequencies, "phases": phases}

    def _width(self) -> int:
        return 2 * len(self.tensors_["frequencies"]) - len(self.tensors_["phases"])

    def _map(self, rows: Tensor, tensors: dict[str, Tensor], out: Tensor) -> None:
        angles = linear(rows[None], tensors["frequencies"][None])[0]
        count, pairs = angles.shape[1], angles.shape[1] - len(tensors["phases"])
        angles[:, pairs:] += tensors["phases"]
        out[:, :count] = angles.cos() * math.sqrt(2 / out.shape[1])
        out[:, count:] = angles[:, :pairs].sin() * math.sqrt(2 / out.shape[1])


def _given(name: str, values: Any, columns: int) -> Tensor:
    table = torch.as_tensor(values, dtype=torch.float64).detach().cpu().clone()
    table = table[:, None] if table.ndim == 1 else table
    if table.ndim != 2 or table.shape[1] != columns or len(table) == 0 or not table.isfinite().all():
        raise ValueError(f"{name} must be finite and of shape [count, {columns}]; their shape is {list(table.shape)}")
    return table


@dataclass(eq=False)
class NystromFeatures(KernelMap):
    """Williams and Seeger 2001: Φ = C W^(-1/2), with C the kernel against landmarks and W the kernel among them.

    With no more rows than `n_components`, each row is a landmark, and the map is exact on them and that much narrower.

    Args:
        n_components: How many landmarks.
        kernel: "rbf", "laplacian", "matern", "cauchy", "polynomial", or a function from tensors [a, d] and [b, d]
            to [a, b].
        gamma: The kernel's inverse width, or "scale" to take it from the data's variance.
        landmarks: "kmeans", "uniform", "segments", "farthest", "leverage", "cholesky", "rpcholesky" or "learned".
        solve: "truncated" drops W's eigenvalues below `regularisation` times their mean; "ridge" adds that to them.
        regularisation: By default, what rounding calls for.
        nu: Matérn's order: 0.5, 1.5 or 2.5.
        degree, coef0: Of the polynomial kernel.
    """

    n_components: int = 100
    kernel: Any = "rbf"
    gamma: float | str = "scale"
    seed: int = 0
    landmarks: str = "kmeans"
    _: KW_ONLY
    solve: str = "truncated"
    regularisation: float | None = None
    nu: float = 1.5
    degree: int = 3
    coef0: float = 1.0

    def _fit(self, x: Any) -> dict[str, Tensor]:
        if not callable(self.kernel):
            self._require_choice("kernel", (*kernels.SHIFT_INVARIANT, "polynomial"))
        self._require_choice("landmarks", CHOICES)
        self._require_choice("solve", ("truncated", "ridge"))
        self._require_integer("degree", 1)
        if self.regularisation is not None and not 0 < self.regularisation < math.inf:
            raise ValueError(f"regularisation must be a positive number, not {self.regularisation!r}")
        count, seed = int(self.n_components), int(self.seed)
        if len(x) > _MOST_LANDMARKS:  # there are never more landmarks than rows
            require_integer("n_components", count, 1, _MOST_LANDMARKS)
        most = max(_CANDIDATES * count, 2048)
        rows = (
            slice(None) if len(x) <= most else np.sort(np.random.default_rng(seed).choice(len(x), most, replace=False))
        )
        points = as_rows(x[rows]).detach()[None]
        centre = points.mean(1, keepdim=True)
        marks = (points if points.shape[1] <= count else self._choose(points - centre, centre) + centre).double()
        centre = centre.double()
        inner = self._kernel(centre)(marks - centre, marks - centre)[0]
        if not inner.isfinite().all():
            raise ValueError("the kernel is not finite on these rows; scale them, or lower gamma")
        share = self.regularisation or torch.finfo(points.dtype).eps * 10
        root = regularised_inverse(inner, self.solve, share * inner.diagonal().mean().abs(), power=0.5)
        return {"landmarks": marks[0], "centre": centre[0], "root": root}

    def _choose(self, points: Tensor, centre: Tensor) -> Tensor:
        count, seed, kernel = int(self.n_components), int(self.seed), self._kernel(centre)
        if self.landmarks == "segments":
            return Segments(points[None], None, count).means(points[None])[0]
        if self.landmarks not in ("kmeans", "learned"):
            return points[:, pick(self.landmarks, points, count, kernel, seed)[0]]
        means, sizes = group_means(points, kmeans(points, count, None, 3, seed), count)
        marks = torch.where(sizes > 0, means, points[:, pick("uniform", points, count, kernel, seed)[0]])
        return marks if self.landmarks == "kmeans" else _learn(marks, points, kernel, seed)

    def _kernel(self, centre: Tensor) -> Kernel:
        """On points from which `centre` has been taken, since distances are more accurate there."""
        if callable(self.kernel):
            return lambda x, y: _checked(self.kernel((x + centre)[0], (y + centre)[0]), x, y)
        if self.kernel == "polynomial":
            return lambda x, y: kernels.polynomial(x + centre, y + centre, self.gamma_, self.degree, self.coef0)
        options = {"nu": self.nu} if self.kernel == "matern" else {}
        return lambda x, y: getattr(kernels, self.kernel)(x, y, self.gamma_, **options)

    def _width(self) -> int:
        return len(self.tensors_["root"])

    def _map(self, rows: Tensor, tensors: dict[str, Tensor], out: Tensor) -> None:
        centre = tensors["centre"][None]
        columns = self._kernel(centre)(rows[None] - centre, tensors["landmarks"][None] - centre)
        out[:] = linear(columns, tensors["root"][None])[0]


def _checked(result: Any, x: Tensor, y: Tensor) -> Tensor:
    matrix = torch.as_tensor(result).to(x)
    if matrix.shape != (x.shape[1], y.shape[1]):
        raise ValueError(f"the kernel must map [a, d] and [b, d] to [a, b], but gave {list(matrix.shape)}")
    return matrix[None]


@torch.enable_grad()
def _learn(marks: Tensor, points: Tensor, kernel: Kernel, seed: int) -> Tensor:
    """Move the landmarks so as to raise the trace of the approximation, which lowers that of its error."""
    marks, rng = marks.clone().requires_grad_(), np.random.default_rng(seed)
    optimizer = torch.optim.Adam([marks], lr=0.02 * float(points.std()), eps=1e-15)
    for _ in range(_LEARNING_STEPS):
        inner, columns = kernel(marks, marks), kernel(points[:, rng.integers(points.shape[1], size=1024)], marks)
        inverse = regularised_inverse(inner, "ridge", 1e-4 * inner.detach().diagonal(dim1=1, dim2=2).mean(1))
        optimizer.zero_grad()
        (-(columns @ inverse * columns).mean()).backward()
        optimizer.step()
    return marks.detach()
