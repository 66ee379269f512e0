"""Scales engines on their own load, since Serve cannot see requests that travel over ZMQ.

Serve pickles this module by value, and applies the bounds and delays of `autoscaling_config` to what it returns.
"""

from typing import Any

from ray.serve.config import AutoscalingContext

LOAD = "requests"
"""The name under which an engine reports its running and waiting requests."""


def by_load(context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
    """As many engines as give each `target_ongoing_requests`."""
    loads = (context.aggregated_metrics or {}).get(LOAD, {})
    config: Any = context.config
    wanted = sum(loads.get(replica, 0) for replica in context.running_replicas) / config.target_ongoing_requests
    if sum(replica in loads for replica in context.running_replicas) < context.target_num_replicas and not wanted:
        return context.target_num_replicas, {}  # An engine that has not reported yet is not known to be idle.
    return wanted, {}
