import tomllib
from pathlib import Path

import numpy as np
import pytest

import fedtier
from fedtier.common.config.loading import load_settings
from fedtier.common.config.settings import FREE_KEYS
from fedtier.common.model.saved import load_saved
from fedtier.server.describing import load_plan
from tests.data.schema.test_inference import features_of
from tests.data.trials import counted, save, trial_of
from tests.ward import configure, succeed, train, write

PEOPLE = ["Ada Quill", "Bo O'Neil", "Quill, Cy", "Dee van Dam", "Eli J. Roth", "Fay Ng-Wu"]


def categories_of(columns, **data):
    rows = len(next(iter(columns.values())))
    return {f.name: f.categories for f in features_of({"a": range(rows)} | columns, **data) if f.name != "a"}


def test_a_value_of_fewer_than_five_rows_is_left_out_and_not_quoted(caplog):
    columns = {"diet": ["soft"] * 20 + ["liquid"] * 3 + [" Liquid"] * 2 + ["secret"] * 4}
    assert categories_of(columns) == {"diet": ("liquid", "soft")}
    assert "'diet': 1 of its 3 values are left out" in caplog.text and "secret" not in caplog.text
    assert categories_of(columns, categories=["Diet"]) == {"diet": ("liquid", "secret", "soft")}
    assert categories_of(columns, values={"Diet": ["Soft", 3.0]}) == {"diet": ("soft", "3")}


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("c", PEOPLE * 10),
        ("c", ["김민준", "이서연", "박지호", "최수아", "정하은", "강도윤"] * 10),
        ("c", ["ada@example.org", "bo@example.org"] * 10),
        ("c", ["fell out of bed when her son was there", "asked for the priest and for his wife"] * 10),
        ("c", [f"p{i}" for i in range(20)] * 3 + ["p0"] * 9),
        ("c", ["Anna", "Quillon", "Pedro"] * 10),
        ("c", ["ROTH, PETER", "QUILL, CY"] * 10),
        ("c", ["maria_quill", "cy_roth"] * 10),
        ("c", ["Anna Quill", "Cy Roth", "Xu Ng"] * 10),
        ("c", ["Dr. Quill", "J. Roth", "nobody"] * 10),
        ("reviewed_by", ["quill", "roth"] * 10),
        ("Driver name", ["quill", "roth"] * 10),
        ("PatientID", ["p1", "p2"] * 10),
        ("last_name", ["quill", "roth"] * 10),
        ("환자 이름", ["가람", "나래"] * 10),
        ("Nurse's notes", ["fine", "fell"] * 10),
        ("titre", ["12345"] + [""] * 30),
    ],
)
def test_a_column_of_names_or_notes_is_left_out_unless_it_is_listed(caplog, name, cells):
    assert categories_of({name: cells}) == {}
    assert f"column {name!r} is left out" in caplog.text and cells[0].lower() not in caplog.text.lower()
    assert len(categories_of({name: cells}, categories=[name])[name]) == len(set(cells) - {""})


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("patient_type", ["in", "out"]),
        ("drug_name", ["aspirin", "heparin"]),
        ("phone", ["Yes", "No"]),
        ("month", ["Jan", "April", "May", "June"]),
        ("germ", ["E. coli", "S. aureus"]),
        ("scan", ["MR Brain", "CT Chest"]),
        ("operator", ["Vodafone", "Orange"]),
        ("paid_by", ["card", "cash"]),
        ("c", ["Charlotte", "Victoria", "Tyler", "Austin"]),
        ("c", ["Ann Arbor", "Detroit", "Lansing"]),
        ("c", ["St. Mary", "John Radcliffe Hospital", "Thomas Jefferson University"]),
        ("c", [f"{place} Clinic" for place in ("Bay", "East", "Hill", "Lake", "Park", "West")]),
        ("c", ["MIA", "JFK"]),
        ("c", ["E. Coli", "S. Aureus"]),
        ("organism", ["K. Pneumoniae", "P. Aeruginosa"]),
        ("c", ["N. America", "S. America", "Europe"]),
        ("c", ["Dr Pepper", "Coke", "Sprite"]),
        ("c", ["jean", "silk", "wool"]),
        ("home_town", ["Alice Springs", "Albert Lea"]),
        ("City", ["New York", "Los Angeles", "San Diego", "Las Vegas", "El Paso", "San Jose"]),
        ("product name", ["Emma", "Oliver", "Mia"]),
        ("wing", ["North Wing", "South Wing", "East Wing"]),
        ("city", ["New York", "Los Angeles", "San Diego", "Boston", "Austin", "Denver"]),
        ("answer", ["Agree", "Neither agree nor disagree", "Do not know"]),
    ],
)
def test_ordinary_categories_are_kept(name, values):
    assert set(categories_of({name: values * 5})[name]) == {value.lower() for value in values}


def test_the_range_of_a_column_is_no_rows_own_value():
    born, phone = features_of({"n": [5550123456, 5559876543], "date of birth": ["1931-02-03", "1999-12-30"]})
    assert (phone.low, phone.high) == (5550000000, 5560000000)
    assert (born.low, born.high) == (-1.4e9, 1e9)


def test_neither_the_range_nor_the_scale_gives_the_oldest_age_or_the_largest_amount():
    age, paid = features_of({"age": [*range(18, 98)] * 5, "paid": [0] * 398 + [3071, 7013]})
    assert (age.low, age.high) == (15, 100)
    assert (paid.high, paid.scale) == (7500, 7500 / 8)


@pytest.mark.parametrize("public", [0, 200], ids=["described by a device", "public rows"])
def test_the_schema_does_not_hold_the_first_and_the_last_date(public):
    days = np.datetime64("2024-03-05") + np.arange(40).repeat(20)  # 1,709,596,800 s to 1,712,966,400 s
    source = save("a.csv", counted(800, day=days.astype(str), bed=["one"] * 800))
    _, day = trial_of(source=source, device="bed", public=public, time="", group="").spec.schema.features
    assert (day.kind, day.low, day.high) == ("date", 1_709_400_000, 1_713_000_000)


def test_the_fleet_vouches_for_categories_that_are_scarce_in_80_public_rows():
    region = np.array([f"r{i % 23}" for i in range(920)], object)
    region[0:400:4] = "one bed's"
    columns = counted(920, bed=[0, 1, 2, 3] * 230, region=region, local=[f"l{i % 60 // 2}-{i % 4}" for i in range(920)])
    _, feature = trial_of(source=save("a.csv", columns), device="bed", public=80).spec.schema.features
    assert feature.name == "region" and sum(value.startswith("r") for value in feature.categories) >= 21


def private_table(rows=600):
    rng = np.random.default_rng(0)
    region = rng.integers(0, 15, rows)
    return {
        "bed": np.arange(rows) % 3,
        "pulse": rng.normal(70, 10, rows).round(1),
        "region": [f"region{number}" for number in region],
        "visitor": rng.choice(PEOPLE, rows),
        "mood": [f"secret{i}" if i % 4 == 0 else "calm" for i in range(rows)],
        "zip": [777000 + i if i % 20 == 0 else 10000 + i % 3 for i in range(rows)],
        "label": np.where(region % 2, "ill", "well"),
    }


def test_no_private_value_reaches_the_model_the_brief_or_the_servers_config(cli):
    write("a.csv", private_table())
    config = succeed(cli, "init", "a.csv", "--device", "bed", "--set", "data.public=80").stdout
    Path("c.toml").write_text(config)
    succeed(cli, "simulate", "c.toml", "--set", "server.rounds=1", "--out", "run")
    succeed(cli, "split", "c.toml", "--out", "parts", "--share-rows")
    plan = load_plan(load_settings(Path("parts/config.toml")), Path("parts"))
    assert plan.model.spec.schema == load_saved(Path("run")).spec.schema
    found = {feature.name: feature.categories for feature in plan.model.spec.schema.features}
    assert (found["mood"], found["zip"], len(found["region"])) == (("calm",), ("10000", "10001", "10002"), 15)
    files = [Path("c.toml"), Path("parts/config.toml"), *Path("run").iterdir()]
    told = b"".join([plan.settings.model_dump_json().encode(), *(file.read_bytes() for file in files)]).lower()
    assert not [word for word in (b"secret", b"quill") if word in told]


def test_a_column_that_was_left_out_does_not_reach_the_servers_files(cli):
    write("a.csv", private_table())
    train(cli, {"data.source": "a.csv", "data.device": "bed", "data.categories": ["zip"], "data.drop": ["zip", "bed"]})
    succeed(cli, "split", "trial.toml", "--out", "parts", "--share-rows")
    for name in ("public", "test"):
        assert Path(f"parts/{name}.csv").read_text().partition("\n")[0] == "pulse,region,mood,label"
    succeed(cli, "simulate", "parts/config.toml", "--out", "again")
    assert load_saved(Path("again")).spec.schema == load_saved(Path("run")).spec.schema


def test_init_does_not_take_a_note_among_numbers_for_a_missing_value(cli):
    write("a.csv", counted(200, pulse=[*private_table(199)["pulse"], "ask Mrs Quill"]))
    done = cli("init", "a.csv")
    assert (done.returncode, done.stdout) == (2, "") and "line 201" in done.stderr


def test_a_run_that_takes_over_names_says_so(cli):
    write("a.csv", private_table() | {"patient": ["ada", "bo"] * 300})
    train(cli, {"data.source": "a.csv", "data.categories": ["patient"]})
    said = succeed(cli, "simulate", "trial.toml", "--set", "model.start=run", "--set", "data.categories=[]").stderr
    assert "column 'patient' seems to name people" in said


def test_a_run_that_began_with_every_value_goes_on_with_them_and_says_so(cli, monkeypatch):
    write("a.csv", private_table())
    with monkeypatch.context() as patch:  # release 0.1.0 recorded none of these settings
        later = {"data.redact", "data.values", "data.integers", "data.group", "data.time"}
        patch.setattr("fedtier.server.identity.FREE_KEYS", FREE_KEYS | later)
        patch.setattr("fedtier.common.config.settings.Data.released", True)
        train(cli, {"data.source": "a.csv", "data.redact": False, "data.split": "rows"})
    schema = load_saved(Path("run")).spec.schema
    assert "redact" not in Path("run/run.json").read_text()
    configure("trial.toml", {"data.source": "a.csv", "server.rounds": 3, "client.steps": 10})
    said = succeed(cli, "simulate", "trial.toml", "--out", "run").stderr
    assert "round 3/3" in said and "round 1/" not in said and "column 'visitor' has rare values, names" in said
    assert load_saved(Path("run")).spec.schema == schema and "ada quill" in str(schema)
    Path("runs").mkdir()
    usual = Path("run").rename("runs/trial-default-0123abcd")  # where it would be, had it been given no --out
    assert f"{usual} has 3 of 3 rounds already" in succeed(cli, "simulate", "trial.toml").stderr
    assert fedtier.simulate(config="trial.toml").out == usual
    assert fedtier.simulate(config="trial.toml", settings={"data.redact": True}).out != usual
    succeed(cli, "simulate", "trial.toml", "--out", "new")
    assert "ada quill" not in str(load_saved(Path("new")).spec.schema)


@pytest.mark.parametrize(
    ("column", "values", "kept"),
    [
        ("bed", ["Anna Quill", "Cy Roth"], False),
        ("bed", ["ada@example.org", "bo@example.org"], False),
        ("patient", ["40017733", "40020918"], False),
        ("patient", ["P01", "P02"], True),
        ("subject", ["1600", "1601"], True),
        ("client", ["north", "south"], True),
        ("client", ["Cy Roth", "Xu Ng"], False),
        ("name", ["pump-a", "pump-b"], True),
        ("place", ["Ann Arbor", "Detroit", "Lansing"], True),
        ("hospital", [f"{place} Clinic" for place in ("Bay", "East", "Hill", "Lake", "Park", "West")], True),
    ],
)
def test_devices_that_are_named_after_people_get_numbers(column, values, kept):
    source = save("a.csv", counted(120, **{column: sorted(values * (120 // len(values)))}))
    assert list(trial_of(source=source, device=column).devices) == (values if kept else ["device-0", "device-1"])
    assert list(trial_of(source=source, device=column, redact=False).devices) == values


def test_a_test_file_finds_its_devices_under_their_numbers():
    source, test = (
        save(name, counted(40, who=[*who] * 20)) for name, who in (("a.csv", PEOPLE[:2]), ("t.csv", PEOPLE[1::-1]))
    )
    owners = trial_of(source=source, test=test, device="who").test_owners
    assert {name: rows[0] for name, rows in owners.items()} == {"device-0": 1, "device-1": 0}


def test_no_persons_name_reaches_a_run_or_a_deployment_but_through_names_toml(cli):
    table = private_table() | {"bed": ["Anna Quill", "Cy Roth", "Peter Ng"] * 200}
    write("a.csv", table | {"wing": ["Dr Zorn", "Dr Zorn", "Dr Yew"] * 200})
    train(cli, {"data.source": "a.csv", "data.device": "bed", "data.site": "wing"})
    printed = succeed(cli, "split", "trial.toml", "--out", "parts", "--share-rows").stdout
    files = [*Path("run").iterdir(), *(Path("parts", name) for name in ("config.toml", "public.csv", "test.csv"))]
    told = b"".join([printed.encode(), *(file.read_bytes() for file in files)]).lower()
    assert not [word for word in (b"anna quill", b"cy roth", b"dr zorn") if word in told]
    assert tomllib.loads(Path("parts/names.toml").read_text()) == {
        "edges": {"site-0": "Dr Yew", "site-1": "Dr Zorn"},
        "devices": {"device-0": "Peter Ng", "device-1": "Anna Quill", "device-2": "Cy Roth"},
    }
    assert "Anna Quill" in Path("parts/devices/site-1/device-1.csv").read_text()
    assert load_plan(load_settings(Path("parts/config.toml")), Path("parts")).model.spec.schema.features


def test_the_servers_files_keep_a_site_that_names_no_person(cli):
    write("a.csv", private_table() | {"bed": ["Anna Quill", "Cy Roth", "Peter Ng"] * 200, "wing": [*"aab"] * 200})
    configure("trial.toml", {"data.source": "a.csv", "data.device": "bed", "data.site": "wing"})
    succeed(cli, "split", "trial.toml", "--out", "parts", "--share-rows")
    assert {"bed", "wing"} & {*Path("parts/test.csv").read_text().splitlines()[0].split(",")} == {"wing"}
    assert load_plan(load_settings(Path("parts/config.toml")), Path("parts")).model.spec.schema.features
    succeed(cli, "simulate", "parts/config.toml", "--out", "run")


def test_windows_of_a_test_file_span_no_two_people_once_their_names_are_gone(cli):
    for name, start in (("a.csv", 0), ("t.csv", 300)):
        time = np.arange(start, start + 300).repeat(2)
        write(name, {"who": ["Anna Quill", "Cy Roth"] * 300, "t": time, "label": np.sin(time / 5) + [0, 9] * 300})
    data = {"source": "a.csv", "test": "t.csv", "public": 100, "device": "who", "time": "t", "window": 4, "horizon": 1}
    configure("trial.toml", {f"data.{name}": value for name, value in data.items()})
    succeed(cli, "split", "trial.toml", "--out", "parts", "--share-rows")
    trial, deployed = (load_plan(load_settings(Path(c)), Path(c).parent) for c in ("trial.toml", "parts/config.toml"))
    assert len(deployed.test) == len(trial.test)
    files = [file.read_text() for file in Path("parts/test").iterdir()]
    assert [(text.count("\n"), "Quill" in text) for text in files] == [(301, False)] * 2


def test_a_warning_takes_no_file_that_is_named_after_a_person_into_the_run(cli):
    Path("beds").mkdir()
    for name in ("Anna Quill", "Cy Roth", "Peter Ng"):
        write(f"beds/{name}.csv", {"x": range(60), "label": [""] + ["a", "b"] * 29 + ["a"]})
    write("beds/Xu Li.csv", {"other": range(60)})
    train(cli, {"data.source": "beds"})
    told = b"".join(file.read_bytes() for file in Path("run").iterdir())
    assert b"stays out" in told and b"without a label" in told
    assert not [name for name in (b"Anna Quill", b"Cy Roth", b"Xu Li") if name in told]
