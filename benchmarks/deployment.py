"""What a deployment costs, with real SuperNodes on loopback: `python -m benchmarks.deployment`.

It times the same exchange with an empty Flower app, with the resident worker, and with a process
that imports everything for each message.
"""

import json
import shlex
import statistics
import tempfile
from pathlib import Path

import numpy as np
from jsonargparse import auto_cli
from PIL import Image

from benchmarks.processes import print_table
from fedssl.flower.kit import Kit, naming_app
from fedssl.flower.local import SITES_AT_ONCE, free_ports, run_here
from fedssl.storage import RunFolder

_EMPTY_SITE = """
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()
app.train()(lambda message, context: Message(RecordDict(), reply_to=message))
"""
# Both servers poll alike, and note their peak memory.
_EMPTY_SERVER = """
import json, pathlib, time
from flwr.app import Message, RecordDict
from flwr.serverapp import ServerApp

app = ServerApp()

@app.main()
def main(grid, context):
    while len(nodes := list(grid.get_node_ids())) < context.run_config["sites"]:
        time.sleep(1)
    seconds = []
    for _ in range(ROUNDS):
        started = time.monotonic()
        unasked, waiting = list(nodes), set()
        while unasked or waiting:
            while unasked and len(waiting) < context.run_config["at_once"]:
                waiting.update(grid.push_messages([Message(RecordDict(), unasked.pop(), "train")]))
            time.sleep(min(0.05 + (time.monotonic() - started) / 50, 2))
            waiting -= {m.metadata.reply_to_message_id for m in grid.pull_messages(waiting)}
        seconds.append(time.monotonic() - started)
    pathlib.Path(FOLDER, "seconds.json").write_text(json.dumps(seconds))
"""
_SERVER = """
import pathlib, resource
from flwr.serverapp import ServerApp
from fedssl.flower import server

app = ServerApp()

@app.main()
def main(grid, context):
    server.app(grid, context)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    pathlib.Path(FOLDER, "peak").write_text(str(peak // 1024))
"""
_APPS = {
    "empty": (_EMPTY_SERVER, _EMPTY_SITE),
    "resident": (_SERVER, naming_app("fedssl.flower.relay")),
    "per_message": (_SERVER, naming_app("fedssl.flower.node")),
}
_FLAGS = (
    "--encoder tiny_cnn --method.hidden_dim 64 --data.image_size 32 --batch_size 4 "
    "--local_steps 1 --participation 1 --server FedAvg --report false --wandb.mode disabled"
)


def measure(app: str, sites: int, rounds: int, flags: str) -> tuple[float, str]:
    """The median seconds of a round after the first, and the server's peak memory in MiB."""
    with tempfile.TemporaryDirectory() as name:
        folder, (port, *own_ports) = Path(name), free_ports(1 + sites)
        kit, names = Kit(folder, "127.0.0.1", port), [f"site{k}" for k in range(sites)]
        flags = f"{_FLAGS} {flags} --rounds {rounds} --out {shlex.quote(f'{name}/run')}"
        rules = {"sites": sites, "timeout": 3600, "at_once": SITES_AT_ONCE}
        kit.write_server({"flags": flags, **rules}, {})
        for half, code in zip(("server", "site"), _APPS[app], strict=True):
            known = f"FOLDER, ROUNDS = {name!r}, {rounds}\n"
            (kit.server / "app" / f"fedssl_{half}.py").write_text(known + code)
        for site, own_port in zip(names, own_ports, strict=True):
            source = _noise(folder / "images" / site)
            kit.write_site(site, {"source": str(source), "root": f"{name}/cache"}, own_port)
        if not run_here(kit, names, Path("runs/deployment-logs")):
            raise SystemExit(f"the run with the {app} app failed")
        if app == "empty":
            return statistics.median(json.loads((folder / "seconds.json").read_text())[1:]), ""
        seconds = [
            row["time/round_s"] for row in RunFolder(folder / "run").metrics.read()[-rounds:]
        ]
        return statistics.median(seconds[1:]), (folder / "peak").read_text()


def _noise(folder: Path) -> Path:
    folder.mkdir(parents=True)
    for number, pixels in enumerate(
        np.random.default_rng(0).integers(0, 256, (8, 32, 32, 3), "u1")
    ):
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return folder


def main(
    sites: int = 1, rounds: int = 6, apps: str = "empty,resident,per_message", flags: str = ""
) -> None:
    """Each site takes one step on four images, so a round is nearly all messages.

    Args:
        sites: How many SuperNodes.
        rounds: How many rounds; the first, which loads everything, does not count.
        apps: Which to time, with commas. The ratio is to the first.
        flags: More flags of train, as one string: --flags="--encoder timm/vit_base_patch16_224".
    """
    found = {app: measure(app, sites, rounds, flags) for app in apps.split(",")}
    first = next(iter(found.values()))[0]
    rows = [[app, f"{s:.2f}", f"{s / first:.2f}", peak] for app, (s, peak) in found.items()]
    print_table(["App", "Seconds a round", "Ratio", "Server's peak MiB"], rows)


if __name__ == "__main__":
    auto_cli(main)
