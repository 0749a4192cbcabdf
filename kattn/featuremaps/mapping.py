"""What the two feature maps share: arrays in and out, bounded batches, files, and scikit-learn's protocol."""

import dataclasses
import json
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from kattn.approx.kernels import MATERN_ORDERS
from kattn.checks import require_choice, require_integer
from kattn.featuremaps.frames import OUTPUTS, as_output, column_names, require_same_columns
from kattn.runtime import spans, tile_elements, wide

FORMAT = 1
_MOST_FOR_SCALE = 2**22  # entries that `gamma="scale"` is taken from


class NotFittedError(ValueError, AttributeError):
    """With the bases of scikit-learn's."""


class KernelMap(ABC):
    """A dataclass of parameters. They are checked in `fit`, because scikit-learn sets them after construction."""

    n_components: int
    kernel: Any
    gamma: float | str
    nu: float
    seed: int

    @abstractmethod
    def _fit(self, x: Any) -> dict[str, Tensor]:
        """The tensors that `_map` needs, from checked rows and `gamma_`."""

    @abstractmethod
    def _map(self, rows: Tensor, tensors: dict[str, Tensor], out: Tensor) -> None: ...

    @abstractmethod
    def _width(self) -> int: ...

    def fit(self, x: Any, y: Any = None) -> Self:
        """`x` is [n, d]: a tensor on any device, or anything that NumPy takes. `y` is ignored."""
        names, x = column_names(x), _matrix(x)
        if len(x) == 0:
            raise ValueError("fit needs at least one row")
        self._require_integer("n_components", 1)
        self._require_integer("seed", 0)
        self._require_choice("nu", MATERN_ORDERS)
        for rows in self._batches(x, 1):
            _require_finite(as_rows(x[rows]), rows.start)
        fresh = type(self)(**self.get_params())  # so that a failure leaves an earlier fit whole
        fresh.n_features_in_, fresh.gamma_ = x.shape[1], self._gamma(x)
        with torch.no_grad():
            self.tensors_ = {name: tensor.to(as_rows(x[:0]).dtype) for name, tensor in fresh._fit(x).items()}
        self.n_features_in_: int = fresh.n_features_in_
        self.gamma_: float = fresh.gamma_
        self._fitted = fresh
        self._name_columns(names)
        return self

    def transform(self, x: Any) -> Any:
        """[n, components], of the kind, device and floating-point dtype of `x`. Rows do not affect one another."""
        fitted, given = self._require_fit(), x
        require_same_columns(column_names(x), getattr(self, "feature_names_in_", None))
        x = _matrix(x)
        if x.shape[1] != self.n_features_in_:
            raise ValueError(f"x has {x.shape[1]} columns, but the map was fitted on {self.n_features_in_}")
        like = as_rows(x[:0])
        # No narrower than the fit, whose inverse would magnify the rounding.
        dtype = torch.promote_types(like.dtype, next(iter(self.tensors_.values())).dtype)
        tensors = {name: tensor.to(like.device, dtype) for name, tensor in self.tensors_.items()}
        if isinstance(x, Tensor):
            out = like.new_empty(len(x), self._width(), dtype=x.dtype if x.is_floating_point() else None)
        else:
            out = torch.from_numpy(np.empty((len(x), self._width()), like.numpy().dtype))  # NumPy gets huge pages
        with torch.autocast(like.device.type, enabled=False):
            for rows in self._batches(x, self._width()):
                batch = as_rows(x[rows])
                _require_finite(batch, rows.start)
                fitted._map(batch.to(dtype), tensors, out[rows])
        chosen = getattr(self, "_sklearn_output_config", {}).get("transform")
        return as_output(out, given, chosen, self.get_feature_names_out)

    def fit_transform(self, x: Any, y: Any = None) -> Any:
        return self.fit(x).transform(x)

    def save(self, path: str | os.PathLike[str]) -> None:
        """One safetensors file. A callable kernel is left out: give it to `load`."""
        parameters = self._require_fit().get_params()
        plain = {name: None if callable(value) else value for name, value in parameters.items()}
        record = {"format": FORMAT, "map": type(self).__name__, "gamma": self.gamma_, "columns": self.n_features_in_}
        record["names"] = getattr(self, "feature_names_in_", None)
        text = json.dumps(record | {"parameters": plain}, default=lambda x: x.tolist())
        scratch = Path(f"{os.fspath(path)}.unfinished")
        save_file({name: x.contiguous() for name, x in self.tensors_.items()}, scratch, {"kattn": text})
        scratch.replace(path)

    @classmethod
    def load(cls, path: str | os.PathLike[str], kernel: Any = None) -> Self:
        """What `save` wrote. No code from the file runs."""
        try:
            with safe_open(path, "pt") as file:
                record = json.loads((file.metadata() or {}).get("kattn", "{}"))
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise ValueError(f"{path} is not a safetensors file: {error}") from None
        if record.get("map") != cls.__name__:
            raise ValueError(f"{path} holds {record.get('map', 'no feature map')}, not {cls.__name__}")
        if record["format"] > FORMAT:
            raise ValueError(f"{path} is in format {record['format']}, but this kattn reads up to {FORMAT}; upgrade it")
        parameters = record["parameters"] | {"kernel": record["parameters"]["kernel"] or kernel}
        if parameters["kernel"] is None:
            raise ValueError(f"{path} was fitted with a callable kernel; pass it as kernel")
        loaded, fitted = cls(**parameters), cls(**parameters)
        for each in (loaded, fitted):
            each.gamma_, each.n_features_in_ = record["gamma"], record["columns"]
        loaded.tensors_, loaded._fitted = tensors, fitted
        loaded._name_columns(record.get("names"))
        return loaded

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}  # type: ignore[arg-type]

    def set_params(self, **parameters: Any) -> Self:
        """They take effect at the next `fit`."""
        if unknown := set(parameters) - set(known := self.get_params()):
            raise ValueError(f"{type(self).__name__} has no {', '.join(sorted(unknown))}; it takes {', '.join(known)}")
        vars(self).update(parameters)
        return self

    def set_output(self, *, transform: str | None = None) -> Self:
        """Have `transform` return a "pandas" or "polars" frame, or by "default" what it was given."""
        if transform is not None:
            require_choice("transform", transform, OUTPUTS)
            self._sklearn_output_config = {"transform": transform}  # the name that scikit-learn's `clone` copies
        return self

    def get_feature_names_out(self, input_features: Any = None) -> Any:
        self._require_fit()
        return np.array([f"{type(self).__name__.lower()}{n}" for n in range(self._width())], object)

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import Tags, TargetTags, TransformerTags  # only scikit-learn calls this

        return Tags(None, TargetTags(required=False), TransformerTags(preserves_dtype=["float64", "float32"]))

    def _name_columns(self, names: list[str] | None) -> None:
        vars(self).pop("feature_names_in_", None)
        if names is not None:
            self.feature_names_in_ = np.array(names, object)

    def _require_fit(self) -> Self:
        if not hasattr(self, "tensors_"):
            raise NotFittedError(f"this {type(self).__name__} is not fitted yet; call fit first")
        return self._fitted

    def _gamma(self, x: Any) -> float:
        if self.gamma == "scale":
            sample = as_rows(x[:: max(x.shape[0] * x.shape[1] // _MOST_FOR_SCALE, 1)]).detach()
            variance = float(sample.var(correction=0)) or 1.0
            return 1 / (x.shape[1] * (variance**0.5 if self.kernel == "laplacian" else variance))
        if not isinstance(self.gamma, int | float | np.number) or not 0 < self.gamma < math.inf:
            raise ValueError(f'gamma must be a positive number or "scale", not {self.gamma!r}')
        return float(self.gamma)

    def _batches(self, x: Any, width: int) -> Any:
        device = x.device if isinstance(x, Tensor) else torch.device("cpu")
        return spans(len(x), max(4 * tile_elements(device) // max(x.shape[1], width), 1))

    def _require_integer(self, name: str, least: int) -> None:
        require_integer(name, getattr(self, name), least)

    def _require_choice(self, name: str, choices: Collection[Any]) -> None:
        require_choice(name, getattr(self, name), choices)


def _matrix(x: Any) -> Any:
    if hasattr(x, "toarray") or getattr(x, "is_sparse", False):
        raise TypeError("x is sparse; make it dense, a batch at a time if it is large")
    x = x if isinstance(x, Tensor) else np.asarray(x)
    if x.ndim != 2 or x.shape[1] == 0:
        raise ValueError(f"x must be [rows, columns] with at least one column, not of shape {list(x.shape)}")
    if x.is_complex() if isinstance(x, Tensor) else x.dtype.kind not in "biufO":
        raise ValueError(f"x must hold real numbers, not {x.dtype}")
    return x


def as_rows(x: Any) -> Tensor:
    """In fp32 or wider. NumPy's integers become float64, as in NumPy."""
    if isinstance(x, Tensor):
        return x.to(wide(x.dtype))
    x = np.ascontiguousarray(x, np.float32 if x.dtype in ("f2", "f4") else np.float64)
    return torch.from_numpy(x if x.flags.writeable and min(x.strides) >= 0 else x.copy())


def _require_finite(rows: Tensor, first: int) -> None:
    if not rows.detach().sum().isfinite() and not rows.isfinite().all():
        raise ValueError(f"x has NaN or infinity in row {first + int(rows.isfinite().all(1).int().argmin())}")
