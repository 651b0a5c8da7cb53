"""Pool as Dask's local scheduler, and as the executor of dask.distributed's workers."""

import threading
from typing import Any

import dask
import distributed

import fastpool


class FastThreadPoolExecutor(fastpool.Pool):
    """distributed tells threads from processes by this name, and get_worker() needs threads."""


class UseFastpool(distributed.WorkerPlugin):  # type: ignore[misc]
    def setup(self, worker: Any) -> None:
        old = worker.executors["default"]
        worker.executors["default"] = FastThreadPoolExecutor(worker.state.nthreads, "fastpool")
        old.shutdown(wait=False)


def square(number: int) -> tuple[int, str]:
    return number * number, threading.current_thread().name


def main() -> None:
    tasks = [dask.delayed(square)(number) for number in range(100)]

    def show(results: Any) -> None:
        print(sum(value for value, _ in results), *{name.split("_")[0] for _, name in results})

    with fastpool.Pool(4, "fastpool") as pool:
        show(dask.compute(*tasks, scheduler=pool))

    cluster = distributed.LocalCluster(
        n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )
    with cluster, distributed.Client(cluster) as client:
        client.register_plugin(UseFastpool())
        show(client.gather(client.compute(tasks)))
        print(len(client.run(lambda dask_worker: dask_worker.executor.stats())), "workers")
        print(client.submit(lambda: distributed.get_worker().status.name).result())


if __name__ == "__main__":
    main()
