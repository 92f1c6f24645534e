"""The one rule for when a label tree stands in for a flat model. docs/many-labels.md states it."""

from dataclasses import replace

from fastlr.errors import InputError
from fastlr.spec import limits
from fastlr.spec.plan import Plan
from fastlr.training.progress import Watch

_FEW_LABELS, _MANY_LABELS = 256, 1000
_LONG_EPOCH = 16e9  # nonzeros × labels; some seconds, and a fit with its search takes dozens
_ASK = "multi_class 'tree' (--multi-class tree)"


def flat_is_slow(labels: int, nonzeros: float) -> bool:
    return labels > _MANY_LABELS or (labels > _FEW_LABELS and labels * nonzeros > _LONG_EPOCH)


def check_flat_limit(labels: int) -> None:
    if labels > limits.MOST_FLAT_CLASSES:
        raise InputError(
            f"{labels:,} labels are past the limit of {limits.MOST_FLAT_CLASSES:,} for a flat "
            f"model; unless the label is a column of ids, fit a label tree: {_ASK}"
        )


def settled(plan: Plan, labels: int, watch: Watch, *, needs_tree: bool, may: bool = True) -> Plan:
    """The plan of a tree if one is needed, `may` be taken, and was left open by the user."""
    if not needs_tree or plan.options.is_tree:
        return plan
    if may and plan.tree_options is not None:
        possible = labels <= limits.MOST_FLAT_CLASSES
        flat = "slow; multi_class 'ovr' (--multi-class ovr) fits one" if possible else "too large"
        watch.say(f"taking a label tree, since a flat model of {labels:,} labels would be {flat}")
        return replace(plan, options=plan.tree_options)
    check_flat_limit(labels)
    watch.say(
        f"a flat model of {labels:,} labels is slow to train; a label tree is much quicker: {_ASK}"
    )
    return plan
