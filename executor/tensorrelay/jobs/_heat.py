"""The heat equation on a plate whose edges keep their temperature."""

from typing import Any, Unpack

from numpy.typing import NDArray

import tensorrelay as tr
from tensorrelay.jobs._inputs import Input, Source, count, real
from tensorrelay.jobs._placing import Placing, Workers
from tensorrelay.jobs._resume import Folder, Progress, Run
from tensorrelay.jobs._table import Columns, Options

_LARGEST = {"float32": 2e37, "float64": 2e307}
"""A step's sum reaches eight times the largest value."""


def heat(
    grid: Source,
    *,
    columns: Columns | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    steps: int = 1000,
    rate: float = 0.2,
    checkpoint: Folder | None = None,
    workers: Workers = None,
    device: str = "auto",
    address: str | None = None,
    progress: Progress | None = None,
    **placing: Unpack[Placing],
) -> NDArray[Any]:
    """The grid after `steps` explicit steps of the five-point stencil: `tensorrelay run heat`.

    `rate` is diffusivity × time step / spacing². Past 0.25 the scheme is unstable, so that is refused.
    `columns`, `header` and `decimal` say how to read a table.
    """
    job = Heat(grid, steps, rate, Options(columns, header, decimal))
    with tr.Executor(workers, device=device, address=address, **placing) as ex:
        return Run(ex, job, checkpoint, progress).finish()


class Heat:
    name = "heat"

    def __init__(self, grid: Source, steps: int, rate: float, table: Options | None = None) -> None:
        self.steps, self.rate = count("steps", steps, 0), real("rate", rate, 0.25)
        self.grid = Input(grid, "grid", table)
        if len(self.grid.shape) != 2 or min(self.grid.shape) < 3:
            raise tr.UsageError(
                f"{self.grid.label}: has shape {self.grid.shape}; a grid has two axes of 3 or more"
            )

    def identity(self) -> object:
        return self.grid.digest(), self.rate

    def program(self, run: Run[Any]) -> NDArray[Any]:
        done, saved = run.resume(self.steps)
        u = saved.pop("grid") if saved else self._start(run.ex)
        grid: NDArray[Any] = run.ex.read(self.diffuse(run, u, done)).result()
        return grid

    def _start(self, ex: tr.Executor) -> Any:
        u = self.grid.shard(ex)
        if (largest := float(abs(u).max())) > (most := _LARGEST[u.dtype.name]):
            raise tr.UsageError(
                f"{self.grid.label}: holds a value of size {largest:.3g}, and over {most:g} a step can "
                f"overflow {u.dtype}. Scale it down"
            )
        return u

    def diffuse(self, run: Run[Any], u: Any, done: int = 0) -> Any:
        v = u.copy()
        with run.ex.capture() as there_and_back:
            self._step(u, v)
            self._step(v, u)
        while done < self.steps:
            run.reached(done, self.steps, {"grid": u})
            if pairs := (self.steps - done) // 2:
                done += 2 * run.advance(there_and_back, pairs)
            else:
                self._step(u, v)
                u, done = v, done + 1
        u.token.result()
        run.reached(done, self.steps, {"grid": u})
        return u

    def _step(self, u: Any, into: Any) -> None:
        middle, up, down, left, right = u[1:-1, 1:-1], u[:-2, 1:-1], u[2:, 1:-1], u[1:-1, :-2], u[1:-1, 2:]
        into[1:-1, 1:-1] = middle + self.rate * (up + down + left + right - 4 * middle)
