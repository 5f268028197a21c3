from pathlib import Path

import pytest
import torch

from fedtier.common.errors import InputError
from fedtier.common.model.saved import load_saved
from tests.ward import train, ward, write


@pytest.fixture
def file(cli):
    write("ward.csv", ward())
    train(cli)
    return Path("run/model.safetensors")


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


def test_no_flipped_bit_gives_another_model(file):
    content, good = file.read_bytes(), load_saved(file)
    header = 8 + int.from_bytes(content[:8], "little")
    for at in [*range(header), *range(header, len(content), 997), len(content) - 1]:
        file.write_bytes(flipped(content, at))
        try:
            found = load_saved(file)
        except InputError as error:
            assert "is damaged" in str(error)
        else:  # the checksum's own name was hit
            assert found.spec == good.spec and found.architecture == good.architecture
            torch.testing.assert_close(found.tensors, good.tensors, rtol=0, atol=0)


@pytest.mark.parametrize("command", ["predict run ward.csv", "simulate trial.toml --set model.start=run"])
def test_a_flipped_weight_is_refused(cli, file, command):
    file.write_bytes(flipped(file.read_bytes(), -4))
    done = cli(*command.split())
    assert done.returncode == 2 and "does not match its checksum" in done.stderr
