"""Which rows a step trains on. Under a curriculum they start short, and double in length until they are whole."""

from kattn.data.examples import Data, Examples
from kattn.train.batches import Schedule
from kattn.train.job import Job


class Curriculum:
    """The shortened stages have equal shares of the first steps. All of it follows from the step."""

    def __init__(self, job: Job, data: Data, shares: int) -> None:
        self.job, self.settings, self.data, self.shares = job, job.settings, data, shares
        first = self.settings.first_length
        self.lengths = [first << n for n in range(data.length.bit_length()) if first << n < data.length]
        self.steps = int(self.settings.curriculum * self.settings.steps) if self.lengths else 0
        self._stage: tuple[int, Examples, Schedule] | None = None

    def size(self, length: int) -> int:
        """Rows a step: a multiple of `shares`, the parts that a batch is computed in."""
        fitting = self.settings.batch_tokens // length if self.settings.batch_tokens else self.settings.batch
        return min(max(fitting // self.shares, 1) * self.shares, self.settings.batch)

    def batch(self, step: int) -> Examples:
        length = self.lengths[step * len(self.lengths) // self.steps] if step < self.steps else self.data.length
        if self._stage is None or self._stage[0] != length:
            rows, size = self.data.splits["train"], self.size(length)
            if length < self.data.length:
                rows = self.job.shortened(rows, length, min(size * -(-self.steps // len(self.lengths)), len(rows)))
            self._stage = length, rows, Schedule(rows, size, self.settings.seed)
        _, rows, schedule = self._stage
        batch = rows[schedule.rows(step)]
        return batch if self.data.relabel is None else self.data.relabel(batch)
