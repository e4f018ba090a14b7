"""Real experiments replayed through the sequential tests, against a classic test at their end.

    python -m benchmarks.statistics_asos PATH/TO/asos.csv

The data is the ASOS Digital Experiments Dataset (Liu, Cardoso, Couturier and McCoy, NeurIPS 2021):
for each metric of each variant, cumulative counts, means and variances. True effects are unknown,
so this measures agreement, not error. No effect was declared for these experiments either, so each
stream gets the one that its final size could find with 80% power. That effect is relative, since
these metrics accumulate: their means grow as an experiment goes on.
"""

import math
import sys
from collections import Counter
from pathlib import Path

import polars as pl

from rampgate.stats import sequential
from rampgate.stats.estimate import compare
from rampgate.stats.fixed import fixed_test
from rampgate.stats.sample_size import normal_quantile
from rampgate.stats.sums import Sums

ALPHA, POWER = 0.05, 0.8
ENDS = ("gain", "not significant", "loss")


def arm(row, side):
    count, mean, variance = (row[f"{name}_{side}"] for name in ("count", "mean", "variance"))
    total = count * mean
    return Sums(count, count, total, count, count * (variance + mean**2), total, high=math.inf)


def streams(path):
    """Rows that lack a variance are passed over. Counts that fall are replayed as they are."""
    rows = pl.read_csv(path, infer_schema_length=None).fill_nan(None).drop_nulls()
    keys = "experiment_id", "variant_id", "metric_id"
    for stream in rows.sort("time_since_start").partition_by(keys):
        yield [(arm(row, "c"), arm(row, "t")) for row in stream.iter_rows(named=True)]


def significant(test):
    return test is not None and test.p is not None and test.p < ALPHA


def backtest(looks):
    """The final test's result, the primary's first verdict with the share of units that it took,
    and whether the confidence sequence, or a classic test at every look, ever left out zero."""
    last = fixed_test(*looks[-1])
    end = ENDS[1] if not significant(last) else ENDS[0] if last.difference > 0 else ENDS[2]
    findable = last.stderr * (normal_quantile(1 - ALPHA / 2) + normal_quantile(POWER))
    verdict, share, crossed = "undecided", 1.0, False
    for control, candidate in looks:
        effect = findable and findable * (control.mean or 0) / looks[-1][0].mean
        if not (effect and (estimate := compare(control, candidate, matched=False))):
            continue
        gain, variance = estimate.difference, estimate.variance
        crossed |= abs(gain) > sequential.radius(variance, effect, ALPHA / 2)
        ratio = sequential.log_likelihood_ratio(gain, variance, effect)
        won = ratio >= sequential.win_level(ALPHA)
        if verdict == "undecided" and (won or ratio <= sequential.futility_level(POWER)):
            verdict, share = "won" if won else "futile", candidate.units / looks[-1][1].units
    return end, verdict, share, crossed, any(significant(fixed_test(*look)) for look in looks)


def main():
    results = [backtest(looks) for looks in streams(Path(sys.argv[1]))]
    print("| Final test | Streams | Won | Futile | Undecided | Sequence left out 0 | Peeking did |")
    print("|---" * 7 + "|")
    for end in ENDS:
        own = [result for result in results if result[0] == end]
        verdicts = Counter(result[1] for result in own)
        counts = [verdicts[verdict] for verdict in ("won", "futile", "undecided")]
        counts += [sum(result[index] for result in own) for index in (3, 4)]
        print(f"| {end} | {len(own)} | {' | '.join(map(str, counts))} |")
    decided = [result for result in results if result[1] != "undecided"]
    agreed = sum((end == "gain") == (verdict == "won") for end, verdict, *_ in decided)
    share = sum(result[2] for result in decided) / len(decided)
    print(f"\n{len(results)} streams. {agreed} of the {len(decided)} verdicts agree with the final")
    print(f"test, and they came after {share:.0%} of the units on average.")


if __name__ == "__main__":
    main()
