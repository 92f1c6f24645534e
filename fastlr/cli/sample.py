"""The tutorial's sample files: generated support tickets of a shop, with a rare class and drift."""

import csv
import io
import random
from collections.abc import Sequence
from pathlib import Path

from fastlr.cli.console import say
from fastlr.errors import InputError
from fastlr.runtime.atomic import replacing

# For each team: its share of the tickets, what they are about, and what is wrong with it.
_TEAMS = {
    "billing": (
        0.35,
        "invoice, payment, refund, receipt, subscription, card, voucher, bill, last order",
        "was charged twice, shows the wrong amount, has not been credited, lacks the discount, "
        "was declined, has the wrong tax, is higher than agreed, looks wrong to me",
    ),
    "shipping": (
        0.35,
        "parcel, delivery, package, tracking link, return, box, shipment, address, last order",
        "has not arrived, came damaged, is stuck at the depot, went to a neighbour, is a week "
        "late, was left in the rain, is missing an item, looks wrong to me",
    ),
    "account": (
        0.25,
        "password, login, profile, email, phone number, username, wish list, address, account",
        "does not work, cannot be reset, will not save, is locked, gives an error, needs "
        "updating, was changed, looks wrong to me",
    ),
    "fraud": (
        0.05,
        "card, account, password, identity, gift card, payment, login, last order",
        "was stolen, was used by a stranger, was hacked, has charges that I never made, was "
        "changed without my consent, shows a purchase from abroad, was asked for by a fake caller",
    ),
}
# In the later month the shop has a wallet, whose charges customers do not recognise.
_NEW_SHARE, _NEW_THINGS = 0.15, "wallet, wallet payment, wallet card"
_NEW_TROUBLES = "has charges that I do not know, shows a purchase twice, was used for two orders"
_OPENINGS = ",,, Hello., Hi there., Good morning., Dear team., Sorry to write again., Urgent!"
_DAYS = (
    "today, yesterday, on Monday, on Friday, last week, this morning, an hour ago, at the weekend"
)
_GOODS = (
    "lamp, kettle, tent, jacket, printer, sofa, bicycle, camera, rug, desk, mixer, drill, watch"
)
_CLOSINGS = ",,, Please help., What can I do?, Thanks., Call me back., Can you check?, I am upset."
_MIXED, _MISFILED = 0.12, 0.02  # shares that also raise another matter, and that have a wrong team
_FILES = {"tickets": (6000, 0), "test": (3000, 0), "later": (3000, 1), "latest": (3000, 1)}
_FILES |= {"urgency": (3000, 0), "urgency-test": (1000, 0)}
_ALARMING = {"Urgent": 1.5, "upset": 1, "again": 0.8, "Call me": 0.6, "today": 0.4, "charge": 0.7}


def _ticket(rng: random.Random, is_later: int) -> tuple[str, str]:
    def one_of(choices: str | Sequence[str]) -> str:
        listed = choices.split(",") if isinstance(choices, str) else choices
        return listed[
            int(rng.random() * len(listed))
        ].strip()  # only random() is the same in every Python

    def any_team() -> str:
        return one_of([name for name, own in _TEAMS.items() for _ in range(round(own[0] * 100))])

    team = any_team()
    _, things, troubles = _TEAMS[team]
    if is_later and team == "billing" and rng.random() < _NEW_SHARE:
        things, troubles = _NEW_THINGS, _NEW_TROUBLES
    matters, other = [(things, troubles)], _TEAMS[any_team()][1:]
    if rng.random() < _MIXED:
        matters.append(other)
    sentences = [f"My {one_of(thing)} {one_of(trouble)}." for thing, trouble in matters]
    sentences.append(
        f"I bought a {one_of(_GOODS)} {one_of(_DAYS)}, no. {rng.random() * 1e5:05.0f}."
    )
    text = " ".join(filter(None, [one_of(_OPENINGS), *sentences, one_of(_CLOSINGS)]))
    return any_team() if rng.random() < _MISFILED else team, text


def _urgency(rng: random.Random, team: str, text: str) -> tuple[int, str]:
    """Replace a ticket's team by a score from 0 to 5, as a rater might give."""
    score = sum(x for word, x in _ALARMING.items() if word in text) + (2 if team == "fraud" else 0)
    return min(round(score + 1.5 * rng.random()), 5), text


def write(folder: str) -> None:
    contents = {}
    for seed, (name, (rows, is_later)) in enumerate(_FILES.items()):
        rng, table = random.Random(seed), csv.writer(text := io.StringIO(), lineterminator="\n")
        table.writerow(["id", "label", "text"])
        for number in range(1, rows + 1):
            ticket = _ticket(rng, is_later)
            row = _urgency(rng, *ticket) if "urgency" in name else ticket
            table.writerow([seed * 10_000 + number, *row])
        contents[Path(folder, f"{name}.csv")] = text.getvalue().encode()
    for path, content in contents.items():
        if path.exists() and path.read_bytes() != content:
            raise InputError(f"{path} exists, and would be lost; name another folder")
    Path(folder).mkdir(parents=True, exist_ok=True)
    for path, content in contents.items():
        with replacing(path) as file:
            file.write(content)
    say(f"wrote {', '.join(path.name for path in contents)} in {folder}")
