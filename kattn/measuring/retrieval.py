"""What an embedding model's users would notice: its pooled vectors, and what a search with them finds."""

from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor

from kattn.measuring.tasks import Vectors

_TOP, _PASSAGES = 10, 100
_MOST_QUERIES = 1000


class Embeddings:
    """Collects each model's vectors over the documents.

    A top ten needs many candidates, so fewer than `_PASSAGES` rows are cut into passages, each the mean of its tokens.
    """

    def __init__(self, pooling: str, documents: int) -> None:
        self.pooling, self.documents = pooling, documents
        self.passages: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, label: str, result: Vectors, exact: Vectors) -> dict[str, float]:
        """One document's figures."""
        rows = [row for row in result.rows if len(row)]
        if not rows:
            return {}
        pooled, cuts = self._pooled(result), -(-_PASSAGES // (self.documents * len(rows)))
        parts = [part.mean(0) for row in rows for part in row.tensor_split(min(cuts, len(row)))]
        self.passages[label].append(pooled if cuts == 1 else torch.stack(parts))
        return {"pooled_cosine": float(F.cosine_similarity(pooled, self._pooled(exact), dim=-1).mean())}

    def _pooled(self, result: Vectors) -> Tensor:
        if result.pooled is not None:
            return result.pooled.flatten(1).float()
        place = {"cls": slice(1), "lasttoken": slice(-1, None)}.get(self.pooling, slice(None))
        return torch.stack([row[place].mean(0) for row in result.rows if len(row)])

    def figures(self, label: str, exact: str) -> dict[str, float]:
        """Each exact vector searches the others: how many of its ten nearest stay so among `label`'s vectors."""
        if sum(map(len, self.passages[label])) <= 2 * _TOP:
            return {}
        mine, wanted = (F.normalize(torch.cat(self.passages[name]), dim=-1) for name in (label, exact))
        asking = torch.arange(0, len(wanted), -(-len(wanted) // _MOST_QUERIES), device=wanted.device)
        found, right = ((wanted[asking] @ x.T).scatter(1, asking[:, None], -2).topk(_TOP)[1] for x in (mine, wanted))
        return {"top10_agreement": float((found[:, :, None] == right[:, None]).any(2).float().mean())}
