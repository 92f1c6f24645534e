"""A program written against a release keeps working: names, signatures, defaults and flags."""

import json
from pathlib import Path

import pytest
import released

SURFACES = sorted((Path(__file__).parents[1] / "saved").glob("*/surface.json"))
TODAY = released.surface()


@pytest.fixture(params=SURFACES, ids=lambda path: path.parent.name)
def then(request):
    return json.loads(request.param.read_text())


def test_names_keep_their_parameters_and_defaults(then):
    for name, parameters in then["names"].items():
        now = TODAY["names"][name]
        assert [entry for entry in now if entry in parameters] == parameters, name
        for place, entry in enumerate(now):
            if entry not in parameters:
                _, kind, default = entry
                assert default, f"{name} has a new parameter with no default"
                assert kind == "KEYWORD_ONLY" or place >= len(parameters), name


def test_commands_keep_their_flags(then):
    for command, flags in then["commands"].items():
        now = TODAY["commands"][command]
        for flag, facts in flags.items():
            assert facts["choices"].keys() <= now[flag]["choices"].keys(), (command, flag)
            assert facts["multiple"] <= now[flag]["multiple"], (command, flag)
            may_grow = {"choices": None, "multiple": None}
            assert now[flag] | may_grow == facts | may_grow, (command, flag)
        assert not any(now[flag]["required"] for flag in now.keys() - flags.keys()), command
