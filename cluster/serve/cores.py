"""Divides a node's cores among the engines that compute on them."""

import math
from typing import NamedTuple

import ray
from ray import serve

from cluster.serve.controller import deployments
from workers.host import usable_cores


class Plan(NamedTuple):
    """One engine deployment."""

    replicas: int
    ranks: int
    nodes: list[str]
    """Of the replicas that have been placed so far."""


def share_of_cores() -> int | None:
    """For each rank of the calling replica, or None if it has the node to itself. It blocks."""
    context = ray.get_runtime_context()
    if (reserved := context.get_assigned_resources().get("CPU", 0)) >= 1:
        return int(reserved)
    num_nodes = sum(node["Alive"] for node in ray.nodes())
    neighbours = count_processes(_plans(), context.get_node_id(), num_nodes)
    return max(1, usable_cores() // neighbours) if neighbours > 1 else None


def count_processes(plans: list[Plan], node: str, num_nodes: int) -> int:
    """How many compute on `node`. While some have no place yet, expect Serve to spread them evenly."""
    here = sum(plan.ranks * plan.nodes.count(node) for plan in plans)
    if all(len(plan.nodes) >= plan.replicas for plan in plans):
        return here
    return max(here, math.ceil(sum(plan.ranks * plan.replicas for plan in plans) / num_nodes))


def _plans() -> list[Plan]:
    plans = []
    for each in deployments(serve.get_replica_context().app_name):
        if each.name.startswith("Engine"):
            bundles = each.deployment_config.placement_group_bundles
            # Those that a rolling update is about to replace do not count.
            staying = (r for r in each.replicas if r.state != "STOPPING" and r.version == each.target_version)
            nodes = [replica.node_id for replica in staying if replica.node_id]
            plans.append(Plan(each.target_num_replicas, len(bundles) if isinstance(bundles, list) else 1, nodes))
    return plans
