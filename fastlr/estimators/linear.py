"""`LogisticRegression` and `Perceptron`: classifiers of matrices."""

import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, Self, TypeVar, cast

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import validate_data

from fastlr.data.corpus import Corpus, class_factors, keyed_by_number
from fastlr.data.dataset import in_memory
from fastlr.data.validation import validated
from fastlr.errors import InputError
from fastlr.estimators.base import Classifier, Probabilistic, print_progress
from fastlr.estimators.inputs import (
    ClassLabels,
    MatrixLike,
    Y,
    as_matrix,
    as_sample_weight,
    as_target,
    with_known_classes,
)
from fastlr.featurise.featuriser import Matrix
from fastlr.model.answers import best_classes
from fastlr.model.decision import Decision
from fastlr.model.flat import Flat
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch, DenseRows
from fastlr.runtime.tasks import thread_count
from fastlr.settings.options import Options
from fastlr.settings.plan import PERCEPTRON, make_plan
from fastlr.train import train
from fastlr.training.callbacks import Callbacks
from fastlr.training.examples import Examples
from fastlr.training.learner import check_flat_limit
from fastlr.update import sgd_batches
from fastlr.update.sgd_batches import SgdState

_FEWEST_FOR_BLAS = 1 << 14  # values of a dense X
_PENALTIES = {
    "l1": "l1_ratio=1",
    "l2": "l1_ratio=0, which is the default,",
    "elasticnet": "only l1_ratio, such as l1_ratio=0.5,",
    "none": "C=float('inf')",
}

Method = TypeVar("Method", bound=Callable[..., Any])


def _checked_scorer(coef: MatrixLike, intercept: MatrixLike) -> Flat:
    coef = as_matrix(coef if sp.issparse(coef) else np.atleast_2d(coef)).copy()
    intercept = np.array(intercept, np.float64, ndmin=1)
    if intercept.shape not in ((1,), coef.shape[:1]):
        raise InputError(
            f"coef has {coef.shape[0]} rows, but intercept the shape {intercept.shape}"
        )
    validated(coef, 1, training=False)
    if not np.isfinite(intercept).all():
        raise InputError("intercept contains NaN or infinity")
    coef = coef if coef.dtype == np.float32 else coef.astype(np.float64)
    return Flat.from_coef(coef, np.broadcast_to(intercept, coef.shape[:1]).copy())


@functools.cache
def _parameters(estimator: Any) -> list[str]:
    return list(estimator._get_param_names())  # which reads the signature at every call


def _no_going_on(name: str) -> InputError:
    return InputError(
        f"a tree has no {name}, because other rows would cluster its labels otherwise; "
        "fit anew, or use multi_class 'ovr'"
    )


def _refuse_scikit_learns(given: dict[str, Any]) -> None:
    """Say what to write for a parameter that only scikit-learn's class has."""
    if "penalty" in given:
        line = _PENALTIES.get(str(given["penalty"]).lower(), "l1_ratio=1 for L1, or 0 for L2")
        raise _NoSuchParameter(f"there is no penalty={given['penalty']!r}; write {line} instead")
    if needless := given.keys() & {"dual", "intercept_scaling"}:
        raise _NoSuchParameter(f"there is no {min(needless)}, and no need for it; leave it out")


class _NoSuchParameter(InputError, TypeError):
    """Python gives a TypeError for an unknown argument, and `set_params` a ValueError."""


def _with_advice(method: Method) -> Method:
    @functools.wraps(method)
    def checked(self: Any, *arguments: object, **parameters: Any) -> Any:
        _refuse_scikit_learns(parameters)
        return method(self, *arguments, **parameters)

    return cast(Method, checked)


class Linear(Classifier):
    n_jobs: int | None
    _stream: SgdState | None = None

    def _given(self) -> dict[str, Any]:
        estimator: type = type(self)
        return {name: getattr(self, name) for name in _parameters(estimator)}

    def _callbacks(self) -> Callbacks:
        return Callbacks(print_progress) if getattr(self, "verbose", 0) else Callbacks()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.classifier_tags.multi_label = getattr(self, "multi_class", "ovr") != "multinomial"
        return tags

    def _adopt(self, model: Model) -> Self:
        self._stream = None
        self.n_features_in_ = model.scorer.n_features
        if names := model.schema.feature_names:
            self.feature_names_in_ = np.array(names, object)
        return super()._adopt(replace(model, scorer=model.scorer.expanded()))

    def _batch(self, X: MatrixLike, *, reset: bool) -> Batch:
        matrix = as_matrix(X)
        batch = validated(matrix, thread_count(self.n_jobs), training=True)
        self._check_columns(X, matrix, reset=reset)
        return batch

    def _check_columns(self, X: Any, matrix: Any, *, reset: bool = False) -> None:
        has_names = hasattr(X, "columns")
        if has_names or hasattr(self, "feature_names_in_"):
            validate_data(self, X if has_names else matrix, reset=reset, skip_check_array=True)
        elif reset:
            self.n_features_in_ = matrix.shape[1]
        elif matrix.shape[1] != self.n_features_in_:
            validate_data(self, matrix, reset=False, skip_check_array=True)  # for its wording

    def _scoring(self, X: MatrixLike) -> tuple[Model, Any, int]:
        scorer, matrix, threads = self._fitted.scorer, as_matrix(X), thread_count(self.n_jobs)
        is_dense = (
            not sp.issparse(matrix) and matrix.size >= _FEWEST_FOR_BLAS and scorer.takes_dense
        )
        rows = DenseRows(values=matrix) if is_dense else validated(matrix, threads, training=False)
        self._check_columns(X, matrix)
        if matrix.shape[1] != scorer.n_features:  # n_features_in_ is of a later fit, which failed
            raise InputError(
                f"X has {matrix.shape[1]} features, but the model has {scorer.n_features}"
            )
        return self._model_for(rows), rows, threads

    def _labelled(
        self, batch: Batch, target: ClassLabels, sample_weight: ArrayLike | None
    ) -> tuple[Corpus, Matrix]:
        batch = batch.with_targets(target.labels, as_sample_weight(sample_weight, len(batch)))
        data = in_memory([batch], thread_count(self.n_jobs)).mixed()
        corpus = Corpus(data, target.classes, target.multilabel)
        return corpus, Matrix(batch.n_features, batch.values.dtype)

    def _corpus(
        self, X: MatrixLike, y: Y, sample_weight: ArrayLike | None, *, for_folds: bool = False
    ) -> tuple[Corpus, Matrix]:
        batch = validated(as_matrix(X), thread_count(self.n_jobs), training=True)
        batch = keyed_by_number(batch) if for_folds else batch
        return self._labelled(batch, as_target(y, len(batch)), sample_weight)

    def _schema(self, y: Y) -> dict[str, object]:
        names = getattr(self, "feature_names_in_", None)
        return {
            "feature_names": None if names is None else names.tolist(),
            "sparse_labels": bool(sp.issparse(y)),
        }

    def _described(self, model: Model, y: Y) -> Model:
        warm_start = bool(getattr(self, "warm_start", False))
        return model.with_schema(**self._schema(y)).with_report(warm_start=warm_start)

    def fit(self, X: MatrixLike, y: Y, sample_weight: ArrayLike | None = None) -> Self:
        """Train on X, which is sparse, dense or a DataFrame. y is labels, or a 0/1 matrix."""
        plan = self._plan()
        warm = getattr(self, "warm_start", False)
        if warm and plan.options.is_tree:
            raise _no_going_on("warm_start")
        if warm and plan.options.is_online:
            raise InputError(
                "solver 'online' has no warm_start; partial_fit goes on from its model"
            )
        earlier = self._whole if warm and hasattr(self, "_model") else None
        batch = self._batch(X, reset=earlier is None)
        corpus, matrix = self._labelled(batch, as_target(y, len(batch)), sample_weight)
        if earlier is not None and not (
            np.array_equal(earlier.classes, corpus.classes)
            and earlier.scorer.outputs == corpus.outputs
        ):
            raise InputError(
                "warm_start needs the classes of the earlier fit; partial_fit can add some"
            )
        model = train(corpus, matrix, plan, self._callbacks(), earlier)
        return self._finish_fit(self._described(model, y))

    def _goes_online(self, options: Options) -> bool:
        """Return whether `partial_fit` takes the online step. Otherwise it is SGD's."""
        if hasattr(self, "_model") and not (self._online or self._model.state):
            return False
        is_tuned = (options.learning_rate, options.schedule) != (
            Options.learning_rate,
            Options.schedule,
        )
        is_sgd = getattr(self, "solver", "sgd") == "sgd" or is_tuned or options.average
        return options.is_online or not (is_sgd or options.beyond_online)

    @available_if(lambda self: getattr(self, "solver", "sgd") in ("auto", "sgd", "online"))
    def partial_fit(
        self,
        X: MatrixLike,
        y: Y,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Take a step for each of these rows. A batch may lack classes, or bring new ones."""
        if getattr(self, "multi_class", None) == "tree":
            raise _no_going_on("partial_fit")
        given = self._given()
        plan = make_plan(given if given.get("solver") == "online" else given | {"solver": "sgd"})
        model, is_online = getattr(self, "_model", None), self._goes_online(plan.options)
        if model is not None and not isinstance(model.scorer, Flat):
            raise _no_going_on("partial_fit")
        batch = self._batch(X, reset=model is None)
        target = as_target(y, len(batch))
        if model is not None and model.decision.multilabel != target.multilabel:
            raise InputError("y must be a 0/1 matrix in every batch or in none")
        target = with_known_classes(
            target, None if target.multilabel else classes, model and model.classes
        )
        if len(target.classes) < 2:
            raise InputError("the first batch has only one class: pass all of them as classes=")
        check_flat_limit(len(target.classes))
        corpus, matrix = self._labelled(batch, target, sample_weight)
        if is_online:
            if isinstance(plan.options.class_weight, Mapping):
                class_factors(plan.options.class_weight, corpus.classes, np.zeros(0))  # checks it
            plan = replace(plan, options=replace(plan.options, solver="online"))
            return self._learn_online(corpus, matrix, plan, **self._schema(y))
        options, model = replace(plan.options, solver="sgd"), model and self._whole
        if options.C == "auto" and model is not None:
            options = replace(options, C=self.C_)
        examples = Examples.of(corpus, corpus.data, matrix)
        model, stream = sgd_batches.advance(model, self._stream, examples, options)
        self._adopt(self._described(model, y))._stream = stream
        return self

    @property
    def coef_(self) -> Any:
        """The weights as (classes, features), or one row for two classes. Sparse if pruned."""
        return self._whole.flat.coef()

    @coef_.setter
    def coef_(self, coef: MatrixLike) -> None:
        self._set_weights(coef, self.intercept_)

    @property
    def intercept_(self) -> np.ndarray:
        return self._fitted.flat.intercept

    @intercept_.setter
    def intercept_(self, intercept: MatrixLike) -> None:
        self._set_weights(self.coef_, intercept)

    def _set_weights(self, coef: MatrixLike, intercept: MatrixLike) -> None:
        scorer, model = _checked_scorer(coef, intercept), self._fitted
        if scorer.outputs != model.flat.outputs:
            raise InputError(f"coef_ must have {model.flat.outputs} rows")
        outdated = {"gap": np.nan, "pruned_gap": None, "held_out": None, "promise": None}
        model = replace(model, scorer=scorer, featuriser=Matrix(scorer.n_features), state={})
        self._adopt(model.with_report(**outdated))

    def score(self, X: MatrixLike, y: Y, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy. A model that abstains is judged by each row's best label."""
        from sklearn.metrics import accuracy_score  # slow to import

        if self._fitted.decision.multilabel:
            found = self.predict(X)
        else:
            found = self.classes_[best_classes(*self._scoring(X))]
        return float(accuracy_score(y, found, sample_weight=sample_weight))

    def _label_sets(self, model: Model, indptr: np.ndarray, ids: np.ndarray) -> Any:
        shape = len(indptr) - 1, len(model.classes)
        ones = sp.csr_matrix((np.ones(len(ids), int), ids, indptr), shape)
        return ones.sorted_indices() if model.schema.sparse_labels else ones.toarray()


class LogisticRegression(Linear, Probabilistic):
    """Logistic regression on a sparse or dense matrix.

    It minimises  C·Σ sᵢ·cross_entropy(yᵢ, w·xᵢ + b) + (1 − l1_ratio)/2·‖w‖² + l1_ratio·‖w‖₁.
    After `fit`, `coef_` and `intercept_` hold the weights, `history_` the loss of each epoch, and
    `gap_` a proven bound on (objective − optimum) / objective.

    Parameters
    ----------
    C : The weight of the loss against the penalty, so a smaller C regularises more. `numpy.inf`
        is no penalty, and "auto" chooses C on held-out rows.
    l1_ratio : 0 is the L2 penalty, 1 is L1, and between them is the elastic net.
    fit_intercept : Whether to learn an intercept. It is never penalised.
    class_weight : "balanced", or a dict from label to weight. Not for multilabel data.
    multi_class : "ovr" for one-vs-all, "multinomial" for softmax, or "tree" for many labels.
    solver : "auto" picks "sdca" or "newton", which both prove their result. "online" visits each
        row once, "sgd" is stochastic gradient descent, and "gd" is batch gradient descent.
    tol : Stop once `gap_` is this small or, without a proof, once the gradient or the gain in loss
        is. 0 runs `max_iter` epochs.
    max_iter : The most epochs. A Newton step counts as one.
    learning_rate : The step of "sgd" and "gd" on the mean objective, or "auto".
    schedule : "decay" lets that step shrink, and "constant" keeps it.
    average : Whether to return the mean of SGD's weights over all steps. Not with L1.
    shuffle : Whether each epoch visits the rows in a new random order.
    early_stopping : Whether to hold rows out, stop when their loss rises, and keep the best epoch.
    validation_fraction : The share of the rows that early stopping holds out.
    n_iter_no_change : How many epochs without a gain end the training.
    max_weights : Keep only about this many of the largest weights. `coef_` is then sparse.
    warm_start : Whether `fit` starts from the weights of the last fit.
    n_jobs : The number of threads, or None for all cores. It does not change the result.
    random_state : The seed of the shuffles and splits.
    verbose : Above 0, print a line for each epoch to standard error.
    n_trees : How many label trees are averaged.
    beam : How many nodes of each level of a tree a prediction follows.
    """

    n_trees, beam = Options.n_trees, Options.beam  # for pickles of the first release
    set_params = _with_advice(Linear.set_params)

    @_with_advice
    def __init__(
        self,
        C: float | str = Options.C,
        *,
        l1_ratio: float = Options.l1_ratio,
        fit_intercept: bool = Options.fit_intercept,
        class_weight: Mapping[Hashable, float] | str | None = Options.class_weight,
        multi_class: str = Options.multi_class,
        solver: str = Options.solver,
        tol: float = Options.tol,
        max_iter: int = Options.max_iter,
        learning_rate: float | str = Options.learning_rate,
        schedule: str = Options.schedule,
        average: bool = Options.average,
        shuffle: bool = Options.shuffle,
        early_stopping: bool = Options.early_stopping,
        validation_fraction: float = Options.validation_fraction,
        n_iter_no_change: int = Options.n_iter_no_change,
        max_weights: int | None = Options.max_weights,
        warm_start: bool = False,
        n_jobs: int | None = Options.n_jobs,
        random_state: int | np.random.RandomState | None = Options.random_state,
        verbose: int = 0,
        n_trees: int = Options.n_trees,
        beam: int = Options.beam,
    ) -> None:
        self.C = C
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.multi_class = multi_class
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.learning_rate = learning_rate
        self.schedule = schedule
        self.average = average
        self.shuffle = shuffle
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.max_weights = max_weights
        self.warm_start = warm_start
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose
        self.n_trees = n_trees
        self.beam = beam

    @classmethod
    def from_weights(
        cls, coef: MatrixLike, intercept: MatrixLike, classes: ArrayLike | None = None
    ) -> Self:
        """Make a fitted model with these weights: one row of `coef` for two classes, else one for
        each."""
        scorer = _checked_scorer(coef, intercept)
        count = max(scorer.outputs, 2)
        labels = np.arange(count) if classes is None else np.array(classes)
        if labels.shape != (count,) or len(np.unique(labels)) < count:
            raise InputError(f"these weights need {count} different classes, not {classes!r}")
        order = labels.argsort()
        if (order != np.arange(count)).any():
            sides = scorer.coef(), scorer.intercept
            scorer = _checked_scorer(*(x[order] if scorer.outputs > 1 else -x for x in sides))
        decision = Decision(binary=scorer.outputs == 1)
        return cls()._adopt(Model(scorer, labels[order], decision, Matrix(scorer.n_features)))


class Perceptron(Linear):
    """The perceptron, as a baseline. It gives no probabilities.

    Parameters
    ----------
    average : Whether to return the mean of the weights over all steps.
    max_iter : The number of epochs. It runs them all.
    shuffle : Whether each epoch visits the rows in a new random order.
    random_state : The seed of the shuffles.
    n_jobs : The number of threads, or None for all cores.
    """

    def __init__(
        self,
        average: bool = PERCEPTRON["average"],
        *,
        max_iter: int = PERCEPTRON["max_iter"],
        shuffle: bool = Options.shuffle,
        random_state: int | np.random.RandomState | None = Options.random_state,
        n_jobs: int | None = Options.n_jobs,
    ) -> None:
        self.average = average
        self.max_iter = max_iter
        self.shuffle = shuffle
        self.random_state = random_state
        self.n_jobs = n_jobs

    def _given(self) -> dict[str, Any]:
        return {**super()._given(), "perceptron": True}
