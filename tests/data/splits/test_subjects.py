import numpy as np
import pytest

from fedtier.common.errors import InputError
from fedtier.data.own import cut_source
from fedtier.data.splits.subjects import repeated_ids
from tests.data.trials import save, settings_of, table_of, trial_of


def visits(people=120, each=4, name="who", spell=lambda number: number + 1):
    """The label is a coin toss for each person, whom height and weight betray."""
    rng = np.random.default_rng(0)
    person = np.tile(np.arange(people), each)
    return {
        name: [spell(number) for number in person],
        "clinic": person % 3,
        "height": rng.normal(172, 9, people).round().astype(int)[person],
        "mass": (rng.normal(75, 12, people)[person] + rng.normal(0, 0.5, len(person))).round(1),
        "noise": rng.normal(size=len(person)).round(3),
        "label": rng.permutation(np.resize(["case", "control"], people))[person],
    }


def ids_of(columns, owners=None):
    return repeated_ids(table_of(columns), settings_of(source="table.csv").data, owners)


def cut_of(columns, others=(), **data):
    return cut_source(settings_of(others, source=save("rows.csv", columns), **data), None)


def assert_apart(values, parts):
    sets = [set(np.array(values)[rows]) - {""} for rows in parts]
    assert all(sets) and sum(map(len, sets)) == len(set(values) - {""})


SPELLINGS = [lambda n: n + 1, lambda n: f"K-{n:03}", lambda n: 100_000 + n * 7919 * 104_729 % 899_981]


@pytest.mark.parametrize("spell", SPELLINGS)
@pytest.mark.parametrize(("people", "each"), [(120, 4), (30, 40), (300, 2), (4000, 3)])
def test_a_repeated_id_is_found_under_any_name(people, each, spell):
    assert ids_of(visits(people, each, "kennung", spell)) == ["kennung"]


def test_a_name_is_enough_for_a_subject_but_not_for_a_kind_or_a_rows_number():
    rng = np.random.default_rng(0)
    columns = {name: rng.integers(1, 30, 600) for name in ("PatientNo", "patient_type", "type_id", "patients", "label")}
    assert ids_of(columns | {"id": np.tile(np.arange(200), 3)}, np.arange(3).repeat(200)) == ["PatientNo"]


@pytest.mark.parametrize("rows", [300, 3000, 12_000])
def test_categories_and_readings_are_no_ids_however_well_they_predict(rows):
    rng = np.random.default_rng(1)
    kind, pulse, drift = rng.integers(0, 22, rows), rng.integers(50, 150, rows), rng.normal(size=(2, rows)).cumsum(1)
    columns = {
        "article": [f"A{number}" for number in kind],
        "aisle": kind,
        "town": np.array([*"abcdefghijklmnopqrstuvwxyz"])[rng.integers(0, 26, rows)],
        "pulse": pulse,
        "beat": 60 / pulse,
        "wear": np.arange(rows) % 90,
        "level": (500 + 3 * drift[0]).round(),
        "heat": drift[1],
    }
    for label, twin in ((rng.integers(0, 2, 22)[kind], "aisle"), (pulse > 100, "article"), (drift[0] > 0, "aisle")):
        assert not ids_of({name: cells for name, cells in columns.items() if name != twin} | {"label": label})


@pytest.mark.parametrize("rows", [400, 3000])
@pytest.mark.parametrize(
    ("name", "kinds", "spell"),
    [
        ("dx", 60, lambda n: f"I{n}.9"),
        ("product_id", 12, lambda n: 100 + n),
        ("admission_source_id", 17, lambda n: n),
        ("alarm_code", 40, lambda n: f"E{n}"),
        ("week", 52, lambda n: n + 1),
        ("engine", 40, lambda n: 1000 + 47 * n + n * n % 41),
        ("subject", 6, lambda n: ["maths", "art", "music", "latin", "sport", "history"][n]),
        ("sorte", 25, lambda n: f"S{n}"),
    ],
)
def test_a_category_that_settles_the_label_and_another_column_stays_a_feature(name, kinds, spell, rows):
    rng = np.random.default_rng(2)
    kind = rng.integers(0, kinds, rows)
    x, label = rng.normal(0, 5, (2, kinds))[:, kind] + rng.normal(size=(2, rows))
    assert not ids_of({name: [spell(n) for n in kind], "x": x, "label": label})


@pytest.mark.parametrize("name", ["eid", "Patientennummer", "unit_number", "serial", "trial"])
def test_a_dozen_subjects_are_found_under_the_usual_names(name):
    assert ids_of(visits(12, 50, name)) == [name]


def test_a_trials_number_within_each_subject_is_no_id():
    assert ids_of(visits(30, 40, "subject") | {"trial": np.arange(1200) // 30}) == ["subject"]


def test_a_trait_of_people_is_not_taken_for_their_id():
    columns = visits(name="who")
    del columns["who"]
    assert not ids_of({name.replace("height", "cm"): cells for name, cells in columns.items()})


def test_ids_that_each_device_counts_from_one_are_found():
    columns = visits(name="nr", spell=lambda number: number // 3)
    assert ids_of(columns, columns["clinic"]) == ["nr"]


def test_the_person_is_chosen_before_their_stays():
    columns = visits(60, 6, "k")
    stays = [f"S{person}-{row // 120}" for row, person in enumerate(columns["k"])]
    assert ids_of({"stay_id": stays} | columns) == ["k", "stay_id"]


@pytest.mark.parametrize("given", [{}, {"group": "record_id"}, {"drop": ["record_id"]}])
@pytest.mark.parametrize("split", ["rows", "last", "devices"])
def test_no_subject_is_in_two_places_even_if_seen_at_several_devices(split, given):
    columns = visits(name="record_id")
    columns["clinic"][:10] = (columns["clinic"][:10] + 1) % 3
    cut = cut_of(columns, device="clinic", split=split, **given)
    assert_apart(columns["record_id"], [cut.test, cut.public, np.concatenate(list(cut.devices.values()))])
    assert [feature.name for feature in cut.spec.schema.features] == ["height", "mass", "noise"]
    assert split == "devices" or (abs(len(cut.test) - 96) <= 4 and abs(len(cut.public) - 38) <= 4)


@pytest.mark.parametrize("given", [{}, {"dirichlet": 0.3}, {"labels": 1}, {"label": "mass"}])
def test_a_made_up_device_gets_whole_subjects_and_rows_without_one_are_spread(given):
    columns = visits(spell=lambda number: f"p{number}" if number < 80 else "")
    cut = cut_of(columns, {"topology.devices": 4}, group="who", **given)
    assert_apart(columns["who"], [cut.test, cut.public, *cut.devices.values()])
    assert 10 < sum(not columns["who"][row] for row in cut.test) < 60


def test_the_latest_subjects_are_the_last_rows():
    columns = visits() | {"who": np.arange(480) // 4}
    assert cut_of(columns, group="who", split="last").test.tolist() == [*range(384, 480)]


@pytest.mark.parametrize(
    ("people", "given", "message"),
    [
        (4, {}, "4 values of 'who' are too few"),
        (12, {"others": {"topology.devices": 10}}, "only 8 values of data.group"),
        (121, {"device": "noise", "split": "devices", "test": 0.5}, "too little to train on"),
    ],
)
def test_too_few_groups_are_refused(people, given, message):
    with pytest.raises(InputError, match=message):
        cut_of(visits(people, 10), group="who", **given)


def test_an_empty_group_turns_the_search_off():
    assert cut_of(visits(), group="").group is None


def test_files_that_share_subjects_with_the_source_are_named_and_the_id_is_still_no_feature(caplog):
    files = {name: save(f"{name}.csv", visits(people)) for name, people in (("source", 120), ("public", 40))}
    assert "who" not in [feature.name for feature in trial_of(**files).spec.schema.features]
    assert "40 values of 'who' are in both data.public and data.source" in caplog.text
