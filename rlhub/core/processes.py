"""One function over many items, in local processes or on a Ray cluster. A worker that dies costs only its item."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

from rlhub.core.home import home
from rlhub.errors import RlhubError, UsageError, import_extra

T = TypeVar("T")
R = TypeVar("R")


class WorkerError(RlhubError):
    """Stands in for the result of a worker that was lost."""


class _Worker(ProcessPoolExecutor):
    """One worker process, in a pool of its own, because one death breaks a whole pool."""

    def __init__(self) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        self._greeting: Future[int] | None = None

    def start(self, work: Callable[[T], R], item: T) -> Future[R]:
        # A first task that cannot fail tells a process that never started from one that was killed.
        self._greeting = self._greeting or self.submit(int)
        return self.submit(work, item)

    def loss(self) -> WorkerError:
        if self._greeting and self._greeting.exception():
            return WorkerError(
                'Its process could not start. In a script, put the call under `if __name__ == "__main__":`.'
            )
        return WorkerError("Its process was killed, perhaps for memory. Run the command again to resume.")


def locally(work: Callable[[T], R], items: Sequence[T], workers: int) -> Iterator[tuple[T, R | WorkerError]]:
    """Each item with its result, as they finish."""
    waiting, others = list(reversed(items)), set(multiprocessing.active_children())
    idle = [_Worker() for _ in range(min(workers, len(items)))]
    running: dict[Future[R], tuple[T, _Worker]] = {}
    try:
        while waiting or running:
            while waiting and idle:
                item, worker = waiting.pop(), idle.pop()
                running[worker.start(work, item)] = item, worker
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                item, worker = running.pop(future)
                is_lost = isinstance(future.exception(), BrokenProcessPool)
                idle.append(_Worker() if is_lost else worker)
                yield item, worker.loss() if is_lost else future.result()
    finally:
        for process in set(multiprocessing.active_children()) - others if running else ():
            process.terminate()
        for worker in (*idle, *(worker for _, worker in running.values())):
            worker.shutdown(wait=False, cancel_futures=True)


def _with_settings(work: Callable[[T], R], item: T, settings: dict[str, str]) -> R:
    for name in [name for name in os.environ if name.startswith("RLHUB_")]:
        del os.environ[name]
    os.environ.update(settings)
    return work(item)


def on_ray(
    work: Callable[[T], R], items: Sequence[T], address: str, *, most: int | None = None, likes_gpu: bool = False
) -> Iterator[tuple[T, R | WorkerError]]:
    """The same on a cluster, with at most `most` at once. Workers get this process's cache and mirror, and no token."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray = import_extra("ray", extra="ray", purpose="--ray")
    try:
        ray.init(address=address, logging_level="ERROR", log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise UsageError(
            f"There is no Ray cluster at {address} ({error}). Start one with `ray start --head`."
        ) from error
    settings = {name: value for name, value in os.environ.items() if name.startswith(("RLHUB_", "HF_ENDPOINT"))}
    settings["RLHUB_HOME"] = str(home())
    try:
        task = ray.remote(num_cpus=1, num_gpus=int(likes_gpu and "GPU" in ray.cluster_resources()))(_with_settings)
        waiting = list(reversed(items))
        running: dict[object, T] = {}
        while waiting or running:
            while waiting and len(running) < (most or len(items)):
                item = waiting.pop()
                running[task.remote(work, item, settings)] = item
            (done,), _ = ray.wait(list(running))
            try:
                result = ray.get(done)
            except ray.exceptions.RayError as error:
                result = WorkerError(f"{error}\nEvery node needs rlhub, and must see the same folders as this one.")
            yield running.pop(done), result
    finally:
        ray.shutdown()
