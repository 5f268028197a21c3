import pytest

import fedtier
from tests.builders import blobs, history, model_bytes, network, train_blobs


def results(out):
    files = [out / name for name in ("model.safetensors", "summary.json", "history.jsonl")]
    return [(file.read_bytes(), file.stat().st_mtime_ns) for file in files]


def other_weights():
    module = network()
    module[0].bias.data += 1
    return module


def test_a_finished_run_started_again_is_left_as_it_is(tmp_path):
    first, before = train_blobs(tmp_path), results(tmp_path)
    assert train_blobs(tmp_path).summary == first.summary
    assert results(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"settings": {"client.lr": 0.5, "seed": 4}}, r"seed was 0 and is 4.*client\.lr was 0\.05 and is 0\.5"),
        ({"settings": {"server.rounds": 2}}, r"3 rounds.*server\.rounds = 2"),
        ({"train": blobs(96, 9)}, "devices' rows"),
        ({"test": blobs(60, 9)}, "test rows"),
        ({"public": blobs(48, 9)}, "public rows"),
        ({"model": other_weights()}, "initial weights"),
    ],
)
def test_a_run_made_otherwise_is_refused_with_the_difference_named(tmp_path, change, named):
    train_blobs(tmp_path)
    before = results(tmp_path)
    with pytest.raises(fedtier.InputError, match=named):
        train_blobs(tmp_path, **change)
    assert results(tmp_path) == before


def test_a_run_that_has_lost_its_run_json_is_not_taken_over_by_other_settings(tmp_path):
    train_blobs(tmp_path)
    (tmp_path / "run.json").unlink()
    with pytest.raises(fedtier.InputError):
        train_blobs(tmp_path, {"client.lr": 0.5})


def test_a_folder_with_other_files_is_refused_and_untouched(tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    with pytest.raises(fedtier.InputError, match="holds files"):
        train_blobs(tmp_path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("model.safetensors", "mine")]


@pytest.mark.parametrize("settings", [{}, {"topology.edges": 0}, {"topology.fraction": 0.5}, {"preset": "default"}])
def test_more_rounds_extend_a_run_to_what_one_go_gives_even_after_a_torn_line(tmp_path, settings):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    train_blobs(whole, settings)
    train_blobs(parts, settings | {"server.rounds": 1})
    with (parts / "history.jsonl").open("a") as file:
        file.write('{"round": 2, "metr')
    train_blobs(parts, settings)
    assert model_bytes(parts) == model_bytes(whole)
    assert history(parts) == history(whole)
