"""How often the loop accepts a placement that misses twice, or a tenth, as often as allowed. Simulated."""

from importlib import import_module

from rtaffinity.output import say_table

RUNS = 1000

# By name, as the tests have no annotations for mypy to follow.
accepted_seeds = import_module("tests.tuning.test_loop").accepted_seeds

if __name__ == "__main__":
    rows = (
        [burst, *(f"{len(accepted_seeds(rate, burst, RUNS)) / RUNS:.1%}" for rate in (2e-3, 1e-4))]
        for burst in (1, 3, 10)
    )
    say_table(("BURST", "TWICE THE ALLOWANCE", "A TENTH"), rows)
