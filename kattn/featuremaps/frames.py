"""Data frames in and out of a feature map, as scikit-learn's own transformers treat them."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

OUTPUTS = ("default", "pandas", "polars")


def column_names(x: Any) -> list[str] | None:
    names = getattr(x, "column_names", None) or getattr(x, "columns", None)  # Arrow's `columns` are the data
    return None if names is None else [str(name) for name in names]


def require_same_columns(names: list[str] | None, fitted: Any) -> None:
    if names is None or fitted is None or names == list(fitted):
        return
    if sorted(names) == sorted(fitted):
        raise ValueError(f"x has its columns in another order than in fit, where they were {_listed(fitted)}")
    # Mere numbers are what a frame gets when nobody names its columns.
    if not any(all(name.isdigit() for name in each) for each in (names, fitted)):
        raise ValueError(f"x has the columns {_listed(names)}, but the map was fitted on {_listed(fitted)}")


def _listed(names: Any) -> str:
    return ", ".join(names[:20]) + ", ..." * (len(names) > 20)


def as_output(out: Tensor, given: Any, chosen: str | None, names: Callable[[], Any]) -> Any:
    """In the container `chosen`, or else in that of scikit-learn's global setting. A tensor stays one unless chosen."""
    if isinstance(given, Tensor) and chosen in (None, "default"):
        return out
    if chosen is None and (sklearn := sys.modules.get("sklearn")):
        chosen = sklearn.get_config()["transform_output"]
    array = (out.float() if out.element_size() < 4 else out).numpy(force=True)
    if chosen in (None, "default"):
        return array
    library = importlib.import_module(chosen)
    if chosen == "polars":
        return library.DataFrame(array, schema=list(names()), orient="row")
    index = given.index if isinstance(given, library.DataFrame) else None
    return library.DataFrame(array, index=index, columns=names(), copy=False)
