"""The gate: a filter at each site that keeps the server from recovering any one patient's data.

It is like the disclosure filters of DataSHIELD. A sum over many images hides each of them, but the
difference between two sums may be a single image. So the gate enforces two rules.

1. Images join the sums only in *intakes* of at least ten groups, and an intake is in a sum either
   whole or not at all. Whatever the server subtracts, within a run or across runs, is then a sum
   over whole intakes. New and corrected labels *wait* until they touch ten groups.
2. The targets of each intake get secret noise, called *jitter*, so that a rare label singles out
   nobody within it. Validation and test images join in intakes too, but get no jitter.

Under secure aggregation the server sees only totals over several sites, so an intake can span
sites. It is then known by a *slot*, its position in a vector of counts that the sites add up. It is
*whole* while all its images are present at all those sites.

- `gate.py` is a site's side, and `admission.py` the server's.
- `ledger.py` stores what a site has admitted, and `register.py` compares that with its images of
  today.
- `jitter.py` draws the noise, and `target_jitter.py` sizes it for each intake.
- `rules.py` has the constants that both sides share.
"""
