"""Keeps what is made anew for each step at one address, where a graph can read it."""

from torch import Tensor


class FixedRows:
    def __init__(self, most_rows: int) -> None:
        self._most_rows = most_rows
        self._rows: Tensor | None = None

    def hold(self, rows: Tensor, padded_to: int = 0, padding: int = 0) -> Tensor:
        """A copy of `rows`. The first call settles their width and their type."""
        if self._rows is None:
            self._rows = rows.new_zeros(self._most_rows, *rows.shape[1:])
        self._rows[: len(rows)] = rows
        if padded_to > len(rows):
            self._rows[len(rows) : padded_to].fill_(padding)
        return self._rows[: max(len(rows), padded_to)]
