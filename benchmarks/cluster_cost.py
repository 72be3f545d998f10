"""Measures a merge between two processes on 127.0.0.1, and works out its cost for many machines."""

import argparse
import os
import pickle
import socket
import statistics
import tempfile
from unittest import mock

import torch
import torch.distributed as dist
from common import hardware, seconds

from lrpilot.run.cluster import Cluster
from lrpilot.run.merger import Merger, drain
from lrpilot.run.progress import Reporter, SharedProgress
from lrpilot.run.settings import resolve
from main import build_model

ROUNDS = 200


def measure(rank, folder, options):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    args, _ = resolve({"architecture": "mlp", "workers": options.workers, "gpu_ids": (-1,)})
    reporter = Reporter(SharedProgress(args))
    merger = Merger(Cluster(rank, 2), build_model(args), reporter.progress, args.sync_interval)
    for i in range(options.records):
        reporter.episode({"reward": i / 7, "length": 20, "val_loss": i / 9, "train_loss": i / 11})

    def merge():
        merger.outgoing.put(reporter.outbox)
        merger.merge()
        drain(merger.incoming)

    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
    ):
        merge()
    sizes = reduce.call_args.args[0].nbytes, gather.call_args.args[1].nbytes
    times = [seconds(merge) for _ in range(ROUNDS)]
    dist.destroy_process_group()
    if rank == 0:
        report(options, *sizes, len(pickle.dumps(reporter.outbox)), times, args.sync_interval)


def report(options, weights, table, records, times, pause):
    median = statistics.median(times)
    print(f"Measured on {hardware()}, two processes, {ROUNDS} rounds:")
    print(f"  weights, all-reduced: {weights:,} bytes")
    print(f"  counts and statistics, all-gathered: {table:,} bytes a machine")
    print(f"  {options.records} log records, sent to the leader: {records:,} bytes a machine")
    print(f"  a round: median {1e3 * median:.1f} ms, slowest {1e3 * max(times):.1f} ms")

    # Rings: the all-reduce goes round twice; the table and the records' sizes go round once each.
    others = options.machines - 1
    sent = 2 * weights * others / options.machines + others * table
    hops, leader = 4 * others + 1, sent + others * records
    total = median + hops * options.latency_us / 1e6 + 8 * leader / (options.gbits * 1e9)
    print(
        f"Worked out for {options.machines} machines at {options.gbits:g} Gbit/s and "
        f"{options.latency_us:g} us a hop:"
    )
    print(f"  each sends {sent:,.0f} bytes a round; the leader receives {leader:,.0f}")
    print(f"  a round: {hops} hops, {1e3 * total:.0f} ms, then a pause of {1e3 * pause:.0f} ms")
    print(f"  the leader's reporter: {8 * leader / (total + pause) / 1e6:.0f} Mbit/s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--machines", type=int, default=64)
    parser.add_argument("--workers", type=int, default=16, help="on each machine")
    parser.add_argument("--records", type=int, default=16, help="from each machine in a round")
    parser.add_argument("--gbits", type=float, default=10, help="assumed speed of a reporter")
    parser.add_argument("--latency-us", type=float, default=100, help="assumed time of a hop")
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # the loopback
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(measure, (folder, options), nprocs=2)


if __name__ == "__main__":
    main()
