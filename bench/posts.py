"""2.3 million real posts (Chris Dary 2013; PDDL 1.0; unfiltered), as two large text sets.

FASTLR_POSTS names a clone of https://github.com/umbrae/reddit-top-2.5-million, which may be bare.
"""

import csv
import io
import json
import os
import random
import subprocess
from pathlib import Path

CLONE = Path(os.environ.get("FASTLR_POSTS", "no-clone"))
ADULT, KINDS = SETS = "reddit-adult", "reddit-kinds"
VOTES = "reddit-votes"
TEST_ROWS = 100_000

csv.field_size_limit(1 << 30)


def _git(*arguments):
    if not CLONE.is_dir():
        raise FileNotFoundError("FASTLR_POSTS does not name a clone of the posts")
    return subprocess.check_output(["git", "-C", CLONE, *arguments]).decode(errors="replace")


def forums():
    return [Path(name).stem for name in _git("ls-tree", "--name-only", "HEAD", "data/").split()]


def of_forum(name):
    """Return its posts, or none if a partial clone lacks its file."""
    try:
        table = _git("show", f"HEAD:data/{name}.csv").replace("\0", "")
    except subprocess.CalledProcessError:
        return []
    rows = csv.DictReader(io.StringIO(table, newline=""))
    return [post for post in rows if post.get("over_18") in ("True", "False")]


def _shuffled_posts():
    found = []
    for name in forums():
        for post in of_forum(name):
            text = f"{post['title']} {post['selftext']}".strip()
            label = "adult" if post["over_18"] == "True" else "safe"
            found.append((post["id"], label, _kind(post), text, _share(post)))
    random.Random(0).shuffle(found)
    return found


def _share(post):
    """Of the votes that were for it."""
    ups, downs = (max(int(post[key]), 0) for key in ("ups", "downs"))
    return ups / (ups + downs or 1)


def _kind(post):
    """What a post leads to."""
    if post["is_self"] == "True":
        return "self"
    if "imgur" in post["domain"]:
        return "image"
    return "video" if "youtu" in post["domain"] or "vimeo" in post["domain"] else "link"


def _write(posts, adult, kinds):
    with open(kinds, "w", encoding="utf-8", newline="") as out:
        by_kind = sorted((post[2:4] for post in posts), key=lambda row: row[0])
        csv.writer(out).writerows([("label", "text"), *by_kind])
    with open(partial := adult.with_suffix(".partial"), "w", encoding="utf-8") as out:
        for key, label, _, text, _ in posts:
            print(
                json.dumps({"id": key, "label": label, "text": text}, ensure_ascii=False), file=out
            )
    partial.rename(adult)


def file(name, split, folder):
    """ADULT is shuffled JSON Lines with two classes, one of them rare. KINDS is quoted CSV with
    four, sorted by label."""
    paths = {
        own: {ADULT: folder / f"{ADULT}-{own}.jsonl", KINDS: folder / f"{KINDS}-{own}.csv"}
        for own in ("train", "test")
    }
    if not paths["train"][ADULT].exists():
        folder.mkdir(parents=True, exist_ok=True)
        posts = _shuffled_posts()
        _write(posts[:TEST_ROWS], *paths["test"].values())
        _write(posts[TEST_ROWS:], *paths["train"].values())
    return paths[split][name]


def votes(split, folder):
    """JSON Lines in which each post's label is its share of the votes."""
    if not (folder / f"{VOTES}-train.jsonl").exists():
        posts = _shuffled_posts()
        for own, rows in {"test": posts[:TEST_ROWS], "train": posts[TEST_ROWS:]}.items():
            with open(partial := folder / "votes.partial", "w", encoding="utf-8") as out:
                for *_, text, share in rows:
                    print(json.dumps({"label": share, "text": text}, ensure_ascii=False), file=out)
            partial.rename(folder / f"{VOTES}-{own}.jsonl")
    return folder / f"{VOTES}-{split}.jsonl"


def texts(path):
    with open(path, encoding="utf-8", newline="" if path.suffix == ".csv" else "\n") as lines:
        rows = list(csv.DictReader(lines) if path.suffix == ".csv" else map(json.loads, lines))
    return [row["text"] for row in rows], [row["label"] for row in rows]
