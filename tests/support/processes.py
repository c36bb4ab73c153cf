"""Real Python processes."""

import os
import subprocess
import sys


def start_python(*words, variables=(), **options):
    """`variables` are added to the environment."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, words)], env=os.environ | dict(variables), **pipes, **options)


def run_python(*words, timeout=240, **options):
    with start_python(*words, **options) as process:
        try:
            streams = process.communicate(timeout=timeout)
        finally:
            process.kill()
    return subprocess.CompletedProcess(words, process.returncode, *streams)


def output_of(*words, **options):
    """What a process prints, which must succeed."""
    result = run_python(*words, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


# Ray's dashboard process asks cloud metadata addresses where it runs, so this head node goes without one.
ON_RAY = """
import os, sys
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")  # Loopback only.
from ray._private.node import Node
from ray.cluster_utils import Cluster
from rlhub.cli import main

Node.start_api_server = lambda *_, **__: None
head = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 10**8, "include_dashboard": False}
cluster = Cluster(initialize_head=True, head_node_args=head)
try:
    main([*sys.argv[1:], "--ray", cluster.address], standalone_mode=False)
finally:
    cluster.shutdown()
"""
