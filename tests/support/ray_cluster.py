"""A script that starts a two-node Ray cluster on this machine, prints its address, and runs until stdin closes.

A line on stdin kills the second node, whose environment has IS_FAILING_NODE set. The argument is a scratch directory.
"""

import sys

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    resources = {"num_cpus": 1, "object_store_memory": 80_000_000, "plasma_directory": sys.argv[1]}
    cluster = Cluster(enable_token_auth=True)
    cluster.add_node(include_dashboard=False, no_monitor=True, dashboard_agent_listen_port=0, **resources)
    failing_node = cluster.add_node(env_vars={"IS_FAILING_NODE": "1"}, **resources)
    print(f"address {cluster.address}", flush=True)
    for _ in sys.stdin:
        cluster.remove_node(failing_node, allow_graceful=False)
    cluster.shutdown()
