"""Data-parallel replicas of a local model, as Ray actors. Only the driver accesses the response cache."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from harness.core.console import log_info
from harness.core.errors import HarnessError, InputError, RunAbortedError, require_extra
from harness.core.protocols import Answer, JsonDict, ModelConfig, Request

from .base import LocalAdapter
from .ray_cluster import (
    ClusterNode,
    ReplicaConfig,
    build_node_selector,
    build_replica_config,
    connect_to_cluster,
    is_remote_cluster,
    probe_nodes,
    select_worker_nodes,
)

_BATCH_SIZE_BY_ENGINE = {"transformers": 64, "vllm": 1024}  # in requests per actor call
_MAX_ACTOR_RESTARTS = 3


class RayReplicas:
    """A `Provider` whose `identity` is that of its workers, since their hardware may not be the driver's."""

    def __init__(self, engine: str | None, name: str, settings: ModelConfig, replica_count: int) -> None:
        require_extra("ray", "--replicas", "ray")
        self.name, self._replica_count = name, replica_count
        self._config = build_replica_config(engine, name, settings)
        self._nodes: list[ClusterNode] | None = None
        if is_remote_cluster():
            with connect_to_cluster() as ray:
                self.identity, self._nodes = probe_nodes(ray, self._config)
        else:  # the workers will run on this machine, so a fully cached run need not start Ray
            self.identity = self._config.open_adapter().identity

    def answer(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Answer]]:
        with connect_to_cluster() as ray:
            nodes = self._nodes or select_worker_nodes(ray.nodes())
            resources = compute_replica_resources(nodes, self._replica_count, self._config.gpus_per_replica)
            actor_class = ray.remote(
                max_restarts=_MAX_ACTOR_RESTARTS,
                max_task_retries=_MAX_ACTOR_RESTARTS,
                **resources,
                **build_node_selector(nodes),
            )(_Worker)
            workers = [actor_class.remote(self._config, self.identity) for _ in range(self._replica_count)]
            try:
                yield from self._dispatch_requests(ray, workers, iter(requests))
            finally:
                for worker in workers:
                    ray.kill(worker)

    def _dispatch_requests(
        self, ray: Any, workers: list[Any], requests: Iterator[Request]
    ) -> Iterator[tuple[Request, Answer]]:
        """Send a batch to each idle worker, and yield the responses. A dead worker's batch is requeued."""
        batch_size = _BATCH_SIZE_BY_ENGINE[self.identity["provider"]]
        idle_workers = list(workers)
        in_flight: dict[Any, tuple[Any, list[Request]]] = {}  # the worker and its batch, by future
        while True:
            while idle_workers and (batch := list(islice(requests, batch_size))):
                worker = idle_workers.pop()
                in_flight[worker.answer.remote(batch)] = worker, batch
            if not in_flight:
                return
            while idle_workers:  # a replica that has not started yet may be waiting for their resources
                ray.kill(idle_workers.pop())
            [future], _ = ray.wait(list(in_flight))
            worker, batch = in_flight.pop(future)
            try:
                result = ray.get(future)
            except ray.exceptions.RayActorError:
                if not in_flight:
                    raise
                log_info(f"A replica of {self.name} failed. Its requests are sent to the other replicas.")
                ray.kill(worker)
                requests = chain(batch, requests)
                continue
            if isinstance(result, HarnessError):
                raise result
            idle_workers.append(worker)
            yield from result


class _Worker:
    """The Ray actor of one replica. It loads the model on its first call."""

    def __init__(self, config: ReplicaConfig, expected_identity: JsonDict) -> None:
        self._config, self._expected_identity = config, expected_identity
        self._adapter: LocalAdapter | None = None

    def answer(self, requests: list[Request]) -> list[tuple[Request, Answer]] | HarnessError:
        try:
            self._adapter = self._adapter or self._open_adapter()
            return list(self._adapter.answer_without_unloading(requests))
        except HarnessError as error:
            return error  # Ray would add a traceback to the message of a raised exception

    def _open_adapter(self) -> LocalAdapter:
        adapter = self._config.open_adapter()
        if adapter.identity != self._expected_identity:
            raise RunAbortedError(
                f"A replica would use {adapter.provider} in {adapter.dtype}, which differs from the run's "
                "recorded configuration. Set --dtype, and prefix the model name with transformers: or vllm:."
            )
        return adapter


def compute_replica_resources(
    nodes: list[ClusterNode], replica_count: int, gpus_per_replica: int
) -> dict[str, int]:
    """Return the Ray resources that each replica reserves.

    Raise InputError if the GPUs are too few, since Ray would leave an unschedulable actor pending forever.
    """
    if any(node.gpu_count for node in nodes):
        max_replicas = sum(node.gpu_count // gpus_per_replica for node in nodes)
        if max_replicas < replica_count:
            raise InputError(
                f"--replicas is {replica_count}, but the cluster's usable GPUs can run at most "
                f"{max_replicas}. Lower --replicas."
            )
        return {"num_gpus": gpus_per_replica}
    replicas_per_node = math.ceil(replica_count / len(nodes))
    return {"num_cpus": min(node.cpu_count for node in nodes) // replicas_per_node}
