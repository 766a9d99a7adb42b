"""The bare training steps of a round, on ready batches: no views, clients or averaging."""

import numpy as np
import torch
import torch.distributed as dist

import fedssl
from benchmarks.workload import LR, Stopwatch, Workload, load
from fedssl.data import Batches, BatchPlan
from fedssl.run.hardware import keep_freed_memory
from fedssl.runtime.products import quick_products


@quick_products()
def run(workload: Workload) -> None:
    keep_freed_memory()
    watch, rng = Stopwatch(workload), np.random.default_rng(0)
    method = workload.method().to(workload.device)
    optimizer = torch.optim.SGD(method.parameters(), LR)
    steps = BatchPlan(workload.batch_size).draw(np.arange(workload.client_size), rng)
    pixels = load(workload).train.pixels.to(torch.device(workload.device))
    ready = list(Batches(pixels, steps, fedssl.Views(), rng))
    mode = "reduce-overhead" if workload.device == "cuda" else None
    loss_of = torch.compile(method.loss, dynamic=False, mode=mode, disable=not workload.compile)
    if workload.processes > 1:
        dist.init_process_group("gloo")
    for _ in range(workload.rounds):
        for batch in ready * (workload.clients // workload.processes):
            optimizer.zero_grad()
            torch.compiler.cudagraph_mark_step_begin()
            with workload.autocast:
                loss = loss_of(batch)
            loss.backward()
            optimizer.step()
        if workload.processes > 1:
            dist.barrier()
        watch.round_ended()
    watch.report()


if __name__ == "__main__":
    run(Workload.from_command_line())
