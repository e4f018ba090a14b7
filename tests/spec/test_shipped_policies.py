"""The shipped policies can fail a dead model, and so do not hold on their own numbers."""

import pytest

from rampgate.metrics.label import score_label
from rampgate.spec.load import read_policy
from tests.spec.test_files import POLICIES


@pytest.mark.parametrize("path", sorted(POLICIES.glob("*.yaml")), ids=lambda path: path.stem)
def test_each_margin_is_under_half_of_what_its_baseline_could_lose(path):
    for metric in read_policy(path).metrics:
        baseline, margin = metric.declared_baseline, metric.margin
        if margin and baseline is not None and metric.is_rate:
            amount = margin.absolute(baseline)
            assert amount < (baseline if metric.higher_is_better else 1 - baseline) / 2, metric.name


@pytest.mark.parametrize(("flagged", "passed"), [(0.93, 0.04), (1, 0)])
def test_late_labels_reads_scores_and_classes(flagged, passed):
    recall, false_alarms = (m.label for m in read_policy(POLICIES / "late-labels.yaml").metrics[:2])
    assert [score_label(recall, each, 1) for each in (flagged, passed)] == [1, 0]
    assert [score_label(false_alarms, each, 0) for each in (flagged, passed)] == [1, 0]
