"""The shipped configs of methods and baselines, and flags that make each cheap to try."""

from helpers import ROOT

CHEAP = "--encoder=tiny_cnn", "--rounds=3"
# So that so few rounds reach each mechanism.
EARLY = {
    "cbafed": "--data.label_fraction=0.5 --algorithm.warmup=0.25 --algorithm.threshold=0 "
    "--algorithm.labelled_fits=6 --rounds=6",
    "cohort": "--dropout=0.2",
    "fedca": "--algorithm.pretrain_steps=2",
    "fedmoco": "--method.queue_size=64 --algorithm.eta=0.5",
    "fedu": "--algorithm.threshold=0",
    "hetero_ssfl": "--algorithm.encoders=[small_cnn]",
    "ldawa": "--algorithm.warmup=1",
    "moments": "--dropout=0.2 --participation=1 --views.first_scale=0.5",
    "median": "--participation=0.75 --faulty=0.4 --fault=noisy --fault_scale=1 --stragglers=0.5 "
    "--local_steps=3",
    "trimmed_mean": "--participation=0.75 --faulty=0.4 --fault=nonfinite --drop_nonfinite "
    "--method=BYOL --image_budget=130",
    "mae": "--encoder=tiny_vit --method.user_verification=1",
    "orchestra": "--algorithm.server_steps=5 --algorithm.local_clusters=2 --method.clusters=4",
    "private": "--privacy.seed=1 --privacy.clip=0.01 --privacy.adaptive --privacy.count_noise=2",
    "semifed": "--algorithm.every=2 --algorithm.confidence=0 --algorithm.most=3 --rounds=4",
    "simclr": "--data.label_fraction=0.5 --method.user_verification=1 --dropout=0.4",
    "simsiam": "--lr=0.003",  # the tiny recipe's own, which its config would replace
}
FILES = [*sorted(ROOT.glob("configs/methods/*")), *sorted(ROOT.glob("configs/baselines/*"))]
CASES = {
    path.stem: [f"--config={path}", *CHEAP, *EARLY.get(path.stem, "").split()] for path in FILES
}
# Between them these have every kind of state and exchange. The long tests take the others too.
BROADEST = "byol", "moments", "scaffold", "private", "median", "isogclr", "fedema", "orchestra"
OTHERS = [name for name in CASES if name not in BROADEST]
