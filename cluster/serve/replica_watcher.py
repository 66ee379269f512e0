"""Serve's hook for learning of engine replicas. Serve pickles this module by value, so it holds no state."""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from cluster.serve import discovery


class ReplicaWatcher(RequestRouter):
    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        discovery.publish(self._deployment_id.name, [replica.replica_metadata for replica in replicas])

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Any replica will do for a call through Ray. Requests do not come this way."""
        return [candidate_replicas]
