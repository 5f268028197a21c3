import tomllib

from fedtier.common.config.loading import load_settings
from fedtier.common.config.settings import dotted
from fedtier.onboarding.config_text import chosen, config_text


def test_any_text_survives_as_a_value_or_a_key_and_a_comment_sets_nothing():
    awkward = "".join(map(chr, range(0xA0))) + "é\u2028"
    values = {"seed": 3, "data.label": awkward, "data.values": {awkward: [1, "a.b"]}, "data.test": 1e-07}
    text = config_text(["first\npreset = 'lean'"], values | {"server.rounds": None}, {"data.label": [awkward]})
    assert dotted(tomllib.loads(text)) == values


def test_a_value_that_the_user_gave_is_written_even_if_it_is_the_presets():
    written = chosen(load_settings(None, {"client.whiten": True}))
    assert written["client.whiten"] is True and "server.shrink" not in written
