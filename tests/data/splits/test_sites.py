from tests.data.trials import counted, numbers, save, trial_of


def by_site(trial):
    return {name: (site.devices, numbers(trial, trial.test.take(site.test))) for name, site in trial.sites.items()}


def ward(**others):
    """Beds p and q are in the north, and r in the south. Each has 20 rows in a run."""
    return counted(60, bed=["p"] * 20 + ["q"] * 20 + ["r"] * 20, **others)


WINGS = ["north"] * 40 + ["south"] * 20


def test_held_out_rows_keep_their_site_even_in_a_flat_topology():
    source = save("ward.csv", ward(wing=WINGS))
    trial = trial_of({"topology.edges": 0}, source=source, device="bed", site="wing", split="last", test=0.1, public=8)
    assert by_site(trial) == {"north": (["p", "q"], [18, 19, 38, 39]), "south": (["r"], [58, 59])}


def test_without_sites_each_device_is_one():
    trial = trial_of(source=save("ward.csv", ward()), device="bed", split="last", test=0.1, public=8)
    assert by_site(trial) == {"p": (["p"], [18, 19]), "q": (["q"], [38, 39]), "r": (["r"], [58, 59])}


def test_made_up_and_wholly_held_out_devices_are_no_sites():
    assert not trial_of({"topology.devices": 2}, source=save("plain.csv", counted(60)), public=8).sites
    assert not trial_of(source=save("ward.csv", ward()), device="bed", split="devices", public=8).sites


def test_a_test_file_names_sites_or_devices_and_other_rows_belong_to_none():
    given = {"source": save("ward.csv", ward(wing=WINGS)), "device": "bed", "site": "wing", "public": 8}
    expected = {"north": (["p", "q"], [4]), "south": (["r"], [1])}
    rows = counted(5, label=["", "no", "yes", "no", "yes"])
    for column in ({"wing": ["north", "South", "west", "", "north"]}, {"bed": ["p", "R", "z", "", "q"]}):
        assert by_site(trial_of(**given, test=save("test.csv", rows | column))) == expected
    assert not trial_of(**given, test=save("test.csv", rows)).sites


def test_test_files_are_matched_to_devices_by_their_names():
    for start, name in enumerate("pq"):
        save(f"train/{name}.csv", counted(30, 30 * start))
    for start, name in enumerate("qz"):
        save(f"test/{name}.csv", counted(2, 2 * start))
    assert by_site(trial_of(source="train", test="test", public=8)) == {"q": (["q"], [0, 1])}
