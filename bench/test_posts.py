"""Large real text: against fastText, with stop words, and at ten times the rows."""

import functools
import itertools

import fasttext_peer
import processes
import pytest
from posts import ADULT, KINDS
from test_text import fasttext_settings
from timing import SLOW_ROUNDS, Timed, best_time
from workloads import SCRATCH, text_file

PROVEN, ONLINE = ("--memory", "2G"), ("--solver", "online")
# The speed-up that is wanted, and the most bytes of memory.
RACES = {
    "adult-proven": (ADULT, PROVEN, 3, 2e9),
    "adult-online": (ADULT, ONLINE, 4, 800e6),
    "kinds-proven": (KINDS, PROVEN, 1.5, 2.4e9),
    "kinds-online": (KINDS, ONLINE, 3, 2.4e9),
}
MOST_ADULT_LOSS = 0.0300


@functools.cache
def fasttext(name):
    """Timed (accuracy, log loss)."""
    settings, model = fasttext_settings(name), SCRATCH / "fasttext.bin"
    seconds = best_time(lambda: fasttext_peer.train(name, *settings, model)).seconds
    held = fasttext_peer.prepared(name, "test")
    return Timed(
        seconds, (fasttext_peer.accuracy(model, held), fasttext_peer.log_loss(model, held))
    )


@pytest.mark.parametrize("case", RACES)
def test_against_fasttext(race, case, tmp_path):
    (name, flags, target, most_bytes), model = RACES[case], tmp_path / "model"
    path = text_file(name, "train")
    peak, cache = race.ours(lambda: processes.peak_and_cache(path, "-o", model, *flags), 3, 1)
    ours, timed = processes.report("evaluate", model, text_file(name, "test"), "-q"), fasttext(name)
    right, loss = timed.result
    assert peak * 2**20 <= most_bytes and cache < 1000  # a warning counts as written
    assert name != ADULT or ours["log_loss"] <= MOST_ADULT_LOSS
    figures = (
        f"accuracy {ours['accuracy']:.2%} against {right:.2%}, log loss {ours['log_loss']:.4f} "
        f"against {loss:.4f}, peak {peak * 2**20 / 1e6:.0f} MB"
    )
    if ours["accuracy"] < right - fasttext_peer.SAME_ACCURACY or ours["log_loss"] > loss:
        race.lost(f"the posts, {case}", "fastText", timed, figures)
    race.against(f"the posts, {case}", target, f"fastText; {figures}", timed, lambda *_: True)


def first_rows(count):
    if not (path := SCRATCH / f"{ADULT}-{count}.jsonl").exists():
        with open(text_file(ADULT, "train"), "rb") as lines:
            path.write_bytes(b"".join(itertools.islice(lines, count)))
    return path


def test_ten_times_the_rows(race, tmp_path):
    path, flags = text_file(ADULT, "train"), ("-o", tmp_path / "model", *PROVEN)
    race.ours(lambda: processes.train(path, *flags), SLOW_ROUNDS, 0)
    tenth = first_rows(216_000)
    race.against(
        "ten times the texts",
        1 / 11,
        "a tenth of them",
        lambda: processes.train(tenth, *flags),
        lambda *_: processes.report("info", tmp_path / "model")["gap"] <= 1e-4,
    )


def test_stop_words(race, tmp_path):
    def cpu_seconds(*flags):
        return processes.cpu_seconds("train", first_rows(600_000), "-qo", tmp_path / "m", *flags)

    cleaned = race.ours(lambda: cpu_seconds("--stop-words", "english"), 2, 1)
    plain = min(cpu_seconds("--ngrams", 2) for _ in range(2))
    figures = f"{cleaned / plain:.2f} times: {cleaned:.1f} against {plain:.1f} s"
    race.note("CPU time with stop words (at most 1.5 times)", figures)
