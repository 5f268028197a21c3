import pytest

from fedtier.report.comparison.findings import findings, lead
from fedtier.report.comparison.tables import entries_table
from fedtier.report.comparison.text import comparison_text
from fedtier.report.measures import RMSE
from tests.report.comparisons import comparison_of


def said(*arguments, **options):
    return [finding.text for finding in findings(comparison_of(*arguments, **options))]


def test_the_table_has_means_and_deviations_and_only_links_that_carried_something():
    table = entries_table(comparison_of({"default": [0.8, 0.82, 0.84], "pooled": [0.9, 0.9, 0.9]}))
    assert table.headings == ["entry", "accuracy, %", "device up", "device down", "time"]
    assert table.rows == [
        ["default", "82.0 ± 2.0", "4 kB", "1 kB", "3.0 s"],
        ["pooled", "90.0 ± 0.0", "–", "–", "3.0 s"],
    ]


@pytest.mark.parametrize(("seeds", "quantile"), [(2, 6.314), (10, 1.833), (30, 1.699)])  # from a printed t-table
def test_a_lead_is_clear_beyond_the_one_sided_quantile_for_its_number_of_seeds(seeds, quantile):
    error = 0.01 / (seeds - 1) ** 0.5  # the standard error of differences that alternate by ±0.01
    for factor in (0.99, 1.01):
        ours = [0.5 + factor * quantile * error + 0.01 * (-1) ** seed for seed in range(seeds)]
        comparison = comparison_of({"default": ours, "public-only": [0.5] * seeds})
        assert lead(comparison, "default", "public-only").clear == (factor > 1)


@pytest.mark.parametrize(
    ("ours", "start", "end"),
    [
        ([0.72, 0.82, 0.92], "Federation beats the public rows alone:", "82.0% against 80.0%."),  # each seed gains
        ([0.76, 0.77, 0.93], "Federation does not beat the public rows alone by a clear margin:", "of 3 seeds."),
        ([0.6, 0.7, 0.8], "Federation does not beat the public rows alone:", "70.0% against 80.0%."),
        ([0.7, 0.8, 0.9], "Federation does not beat the public rows alone:", "of 3 seeds."),
        ([0.9, None, 1.0], "Federation does not beat the public rows alone:", "not finite against 80.0%."),
    ],
)
def test_a_lead_is_judged_seed_by_seed(ours, start, end):
    (text,) = said({"default": ours, "public-only": [0.7, 0.8, 0.9]})
    assert text.startswith(start) and text.endswith(end)


def test_one_seed_is_called_chance():
    assert said({"default": [0.9], "public-only": [0.8]})[0].endswith("on one seed, so this may be chance.")


def test_a_lower_error_wins():
    assert said({"default": [2.0, 2.1], "public-only": [3.0, 3.1]}, measure=RMSE) == [
        "Federation beats the public rows alone: default has RMSE 2.05 against 3.05."
    ]


def test_the_finding_is_about_the_users_preset_and_not_the_best():
    scores = {"fedavg": [0.9, 0.9], "default": [0.7, 0.7], "public-only": [0.8, 0.8]}
    (text,) = said(scores)
    assert text.startswith("Under default, federation does not beat") and text.endswith("It does under fedavg.")
    assert said(scores, wanted="fedavg")[1] == "No gain over those rows was shown for default."


def test_a_site_that_loses_is_named_although_the_mean_gains():
    scores = {"default": [0.9, 0.9, 0.9], "local-only": [0.6, 0.6, 0.6]}
    sites = {"usual": scores, "odd": {"default": [0.5, 0.5], "local-only": [0.8, 0.8]}}  # no test rows in one seed
    assert said(scores, sites, kept=0.1) == [
        "Site 'odd' does worse under default than alone: accuracy 50.0% against 80.0% on its 40 test rows. "
        "10% of its updates were kept."
    ]
    assert said(scores, {"a": scores, "b": scores}) == [
        "None of the 2 sites scored does worse under default than alone."
    ]


def test_of_many_losing_sites_the_worst_are_named_and_all_are_counted():
    sites = {f"s{i}": {"default": [0.5 - i / 100], "local-only": [0.8]} for i in range(8)}
    texts = said({"default": [0.9], "local-only": [0.6]}, sites)
    assert len(texts) == 6 and "'s7'" in texts[0] and "8 of the 8" in texts[-1]


def test_a_sites_name_cannot_steer_the_terminal():
    scores = {"default": [0.5], "local-only": [0.6]}
    text = comparison_text(comparison_of(scores, {"\x1b[2Jx": scores}))
    assert "\x1b" not in text and text.count(r"\x1b[2Jx") == 2


def test_a_forecast_is_shown_beside_persistence():
    comparison = comparison_of({"default": [2.0], "pooled": [1.0]}, measure=RMSE)
    comparison.summaries[0]["persistence"] = {"rmse": 1.5}
    assert entries_table(comparison).rows[-1] == ["persistence", "1.5", "–", "–", "–"]
    assert findings(comparison)[0].text == "The forecast does not beat persistence: default has RMSE 2 against 1.5."
