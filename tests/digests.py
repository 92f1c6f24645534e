"""Prints digests of what the vector kernels make, for `emulate.sh` to compare between machines."""

import csv
import hashlib
import json
import random
import re
import tempfile
from pathlib import Path

import fastlr
from fastlr.cli.main import main
from fastlr.model import storage

LETTERS = "abcdeEFG019_" * 8 + "éßİ語한,.!'😀\u0301"


def show(name, *contents):
    print(name, hashlib.sha256(b"".join(map(bytes, contents))).hexdigest())


def rows(count):
    rng = random.Random(0)
    words = ["".join(rng.choices(LETTERS, k=rng.randint(1, 12))) for _ in range(3000)]
    for row in range(count):
        own = rng.choices(words[row % 3 :: 3], k=2) + rng.choices(words, k=rng.randint(0, 40))
        yield {"label": "abc"[row % 3], "text": " ".join(own)}


def digests(folder):
    made = list(rows(3000))
    for sizes in None, (2, 4):
        vectorizer = fastlr.TextVectorizer(
            char_ngrams=sizes, weighting="count", norm=None, min_df=1
        )
        X = vectorizer.transform([row["text"] for row in made])
        show(f"counts {sizes}", X.indices.data, X.data.data)
    train, test, model, out = (str(folder / x) for x in ("a.jsonl", "b.csv", "model", "out.jsonl"))
    Path(train).write_bytes("".join(json.dumps(row) + "\n" for row in made).encode())
    with open(test, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, ["label", "text"])
        writer.writeheader()
        writer.writerows({**row, "text": row["text"].replace(",", "")} for row in made)
    main(["train", train, "-o", model, "-q", "--memory", "8M"])
    show("weights", storage.load(model).scorer.coef().tobytes())
    main(["predict", model, test, "-o", out, "-q", "--scores"])
    # Calibration is fitted with the system's exp, so a probability's last digit may differ.
    show("scores", re.sub(rb'"probability": [^,]*', b"", Path(out).read_bytes()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        digests(Path(scratch))
