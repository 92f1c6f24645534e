"""Choosing the n-grams of a text, and their weighting. docs/method.md states the rules."""

import math
import operator
import warnings
from collections import Counter
from dataclasses import replace

import numpy as np

from fastlr.data.corpus import Corpus
from fastlr.data.survey import power_of_two_share
from fastlr.data.vocabulary import add_rows
from fastlr.errors import DataWarning
from fastlr.featurise.encoded import Embedding
from fastlr.featurise.featuriser import Featuriser, Loss, Say
from fastlr.featurise.fitting import fit_sample, idf, texts_of, uses_labels, with_texts
from fastlr.featurise.ngrams import ONLY_TEXT, Ngrams, TextSizes
from fastlr.featurise.tabular import Hashed, Vectors
from fastlr.featurise.union import leaves
from fastlr.kernels.arrays import FACTOR_LEVELS
from fastlr.parts.records import Records
from fastlr.settings.plan import Plan
from fastlr.settings.recipe import Recipe

_SHORT_TEXT = 300  # characters; shorter texts have too few words to do without character n-grams
_SYLLABIC_SHARE = 0.3
_BLANK_SHARE = 0.1  # fewer empty texts are usual in real data
_MANY_TEXTS = 1000  # from here on, a feature of a single text only adds noise and size
_NONZEROS_A_CHARACTER = 0.3  # of words and their pairs; each size of character n-gram adds 1
# For a tree, whose rarest labels have little else to go by. Past these numbers of characters,
# character n-grams and the features of a single text gain too little for their cost.
_MOST_FOR_CHARACTERS, _MOST_FOR_SINGLES = 2_000_000, 4_000_000
# Work is nonzeros times blocks of classes. Past this much, character n-grams add seconds.
_COSTLY_WORK, _FEW_NONZEROS, _CLASSES_A_BLOCK = 50e6, 10e6, 16
_TRIED_WORK, _MOST_TRIED_BLOCKS = 8e6, 4
# The share of the loss that one more nonzero in each row must save. A sample overstates the gain of
# character n-grams, so they must save as much again for each doubling from it to all rows.
_GAIN_A_NONZERO = 1.25e-4
_FEWEST_FOR_BAYES = 300  # texts; fewer would choose between the weightings by luck
_FEW_TEXTS, _ENOUGH_TEXTS = 1000, 5000  # see `featurise.fitting.idf`


def _scarcity(texts: int) -> float:
    """Return 1 for few texts and 0 for enough, and between them linear in their logarithm."""
    return float(np.interp(math.log(texts or 1), np.log([_FEW_TEXTS, _ENOUGH_TEXTS]), [1, 0]))


def _default_recipe(sizes: TextSizes, *, for_tree: bool, is_scarce: bool) -> Recipe:
    texts, _, characters, syllabic = sizes
    keeps_all = texts < _MANY_TEXTS or (for_tree and characters <= _MOST_FOR_SINGLES)
    recipe = Recipe() if is_scarce else Recipe(norm="balanced", min_df=1 if keeps_all else 2)
    if characters > _SHORT_TEXT * texts:
        return recipe
    if syllabic > _SYLLABIC_SHARE * characters:
        return replace(recipe, char_ngrams=(1, 3))
    if for_tree and characters > _MOST_FOR_CHARACTERS:
        return recipe
    return replace(recipe, char_ngrams=(2, 5))


def _sizes(part: Records) -> TextSizes:
    return TextSizes.of(part.texts)


def measured(ngrams: Ngrams, corpus: Corpus, plan: Plan) -> Ngrams:
    """Note the sizes of the training texts, and warn if many are empty."""
    if ngrams.field != ONLY_TEXT:
        sizes = TextSizes.of(ngrams.texts(corpus.sample))
        sizes = TextSizes(*(round(x / corpus.sample_share) for x in sizes))
        return replace(ngrams, sizes=sizes, scale=corpus.likely_scale)
    sizes, rows = TextSizes(*corpus.data.total(_sizes)), corpus.size[0]
    if _BLANK_SHARE * rows < sizes.blank < rows:
        which = "sampled texts" if corpus.scale > 1 else "texts"
        message = f"{sizes.blank:,} of the {rows:,} {which} are empty"
        doubt = f"is this the right {plan.setting('--text-column', 'column')}?"
        warnings.warn(f"{message}: {doubt}", DataWarning, stacklevel=3)
    return replace(ngrams, sizes=sizes, scale=corpus.likely_scale)


def planned(ngrams: Ngrams, plan: Plan) -> Ngrams:
    """Take the recipe that the user gave, or else the default for these texts and learner."""
    if ngrams.sizes is None:
        return ngrams
    if plan.recipe:
        return replace(ngrams, recipe=plan.recipe)
    options = plan.options  # a stream has no fixed number of texts
    sizes = TextSizes(*(round(x * ngrams.scale) for x in ngrams.sizes))
    scarcity = 0.0 if options.is_tree or options.is_online else _scarcity(sizes.filled)
    recipe = _default_recipe(sizes, for_tree=options.is_tree, is_scarce=scarcity > 0)
    return replace(ngrams, recipe=recipe, scarcity=scarcity)


def _with_characters(featuriser: Featuriser, count: int) -> Featuriser:
    """Keep only so many of the shortest sizes of character n-grams."""

    def shortened(text: Ngrams) -> Ngrams:
        shortest, longest = text.recipe.char_ngrams or (1, 0)
        longest = min(longest, shortest + count - 1)
        sizes = (shortest, longest) if longest >= shortest else None
        return replace(text, recipe=replace(text.recipe, char_ngrams=sizes))

    return with_texts(featuriser, shortened)


def _nonzeros(leaf: Featuriser, corpus: Corpus) -> float:
    if isinstance(leaf, Ngrams) and leaf.sizes is not None:
        shortest, longest = leaf.recipe.char_ngrams or (1, 0)
        return leaf.sizes.characters * (_NONZEROS_A_CHARACTER + longest - shortest + 1)
    if isinstance(leaf, Hashed):
        return corpus.size[0] * 2 * len(leaf.columns)
    if isinstance(leaf, Vectors | Embedding):
        return corpus.size[0] * leaf.n_features
    return sum(corpus.data.each(operator.attrgetter("nonzeros")))


def nonzeros(featuriser: Featuriser, corpus: Corpus) -> float:
    """Estimate the nonzeros that the corpus will have."""
    return sum(_nonzeros(leaf, corpus) for leaf in leaves(featuriser))


def with_paying_characters(
    featuriser: Featuriser, what: str, corpus: Corpus, plan: Plan, loss: Loss, say: Say
) -> Featuriser:
    """Keep the character n-grams only if they pay. Where their cost is felt, the two shortest sizes
    must earn theirs. The featuriser is of one text or of a table."""
    blocks = 1 if plan.options.is_tree else -(-corpus.outputs // _CLASSES_A_BLOCK)
    if plan.recipe or nonzeros(featuriser, corpus) * corpus.likely_scale < max(
        _FEW_NONZEROS, _COSTLY_WORK / blocks
    ):
        return featuriser
    both = words, short = _with_characters(featuriser, 0), _with_characters(featuriser, 2)
    work = nonzeros(short, corpus) * min(blocks, _MOST_TRIED_BLOCKS)
    share = power_of_two_share(corpus.sample_share, _TRIED_WORK / work)
    sample, gain, needed = corpus.keyed_sample(featuriser.keyed, share), 0.0, 0.0
    longer = nonzeros(short, corpus) / (nonzeros(words, corpus) or 1)
    if len(np.unique(sample.known_labels.ids)) > 1:
        plain, rich = (fit_sample(x, sample, corpus.data.threads)[1] for x in both)
        lower, higher = loss(rich), loss(plain)  # the first settles how many folds there are
        gain = 1 - lower / higher if 0 < higher < np.inf else 0.0
        longer = rich.nonzeros / (plain.nonzeros or 1)
        more = (rich.nonzeros - plain.nonzeros) / len(sample)
        needed = _GAIN_A_NONZERO * more * (1 - math.log2(share / corpus.likely_scale))
    flag, gain = plan.setting("--char-ngrams", "char_ngrams"), max(gain, 0)
    say(
        f"{'taking' if gain > needed else 'leaving out'} character {what}: on {len(sample):,} rows "
        f"they lower the loss by {'' if gain > needed else 'only '}{gain:.0%}, and make each row "
        f"{longer:.1f} times as long; {flag} sets them"
    )
    return short if gain > needed else words


def tuned_text(ngrams: Ngrams, corpus: Corpus, plan: Plan, loss: Loss, say: Say) -> Featuriser:
    if not (sizes := ngrams.recipe.char_ngrams):
        return ngrams
    column = f" of {ngrams.field.name!r}" if ngrams.field.name else ""
    what = f"{sizes[0]}-{sizes[0] + 1}-grams{column}"
    return with_paying_characters(ngrams, what, corpus, plan, loss, say)


def weightings(featuriser: Featuriser, plan: Plan, *, binary: bool) -> list[Featuriser]:
    """List a featuriser for each way to weigh the counts. Held-out rows choose among them."""

    def has_enough(text: Ngrams) -> bool:
        return text.sizes is None or text.sizes.filled >= _FEWEST_FOR_BAYES

    def by_bayes(text: Ngrams) -> Ngrams:
        # Naive Bayes's factors already weigh the kinds of feature against each other.
        recipe = replace(text.recipe, weighting="nb", norm="l2")
        return (
            replace(text, recipe=recipe, factors=None, scarcity=0.0) if has_enough(text) else text
        )

    if plan.recipe or not binary or not any(map(has_enough, texts_of(featuriser))):
        return [featuriser]
    return [featuriser, with_texts(featuriser, by_bayes)]


def frozen_text(text: Ngrams, sample: Corpus, buckets: int, plan: Plan) -> Ngrams | None:
    recipe = text.recipe
    wanted = buckets if recipe.learns and not recipe.n_features else recipe.grams.buckets
    needs_all_rows = uses_labels(text) or (plan.recipe and recipe.min_df > 1)
    if wanted > buckets or recipe.norm is None or needs_all_rows:
        return None
    ngrams = replace(text, recipe=replace(recipe, n_features=wanted, min_df=1), scarcity=0.0)
    if not recipe.has_factors:
        return ngrams
    frequencies, texts = np.zeros(wanted, np.int32), sample.size[0]
    for rows in sample.data.each(ngrams.count, Counter()):
        add_rows(rows, frequencies)
    levels = FACTOR_LEVELS[:-1].searchsorted(idf(ngrams, np.arange(texts + 1), texts))
    return replace(ngrams, factors=levels.astype(np.uint8).take(frequencies))
