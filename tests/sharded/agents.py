"""Runs a script or a function under torchrun, with an agent on localhost for each node.

The agents and their workers are forked, which saves each of them the imports.
"""

import contextlib
import os
import pickle
import socket
import sys
import tempfile
from pathlib import Path

from tests.sharded.ranks import LOOPBACK, PATIENCE, results_in, serve, started


def torchrun(workers, script, *args, restarts=0):
    """`workers` has a number for each node. Return the agents' exit codes."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        endpoint = f"127.0.0.1:{probe.getsockname()[1]}"
    # Only the static rendezvous keeps the nodes in order, and only the other restarts them all.
    common = [
        *(f"--nnodes={len(workers)}", f"--max-restarts={restarts}", "--local-addr=127.0.0.1"),
        *(f"--rdzv-backend={'c10d' if restarts else 'static'}", f"--rdzv-endpoint={endpoint}"),
        *("--start-method=fork", "--run-path", str(script), *map(str, args)),
    ]
    with contextlib.ExitStack() as stack:
        agents = []
        for node, count in enumerate(workers):
            own = f"--node-rank={node}", f"--nproc-per-node={count}"
            agents.append(stack.enter_context(started(_agent, *own, *common)))
        for agent in agents:
            agent.join(PATIENCE)
        return [agent.exitcode for agent in agents]


def on_nodes(workers, function, *args):
    """Return each rank's result."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps((function, args)))
        torchrun(workers, __file__, folder)
        return results_in(folder, sum(workers))


def own_disk(root):
    return root / f"node-{os.environ['GROUP_RANK']}"


def _agent(*args):
    from torch.distributed.run import main

    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, OMP_NUM_THREADS="1")
    main(args)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    serve(folder, "env://", *pickle.loads((folder / "call").read_bytes()))
