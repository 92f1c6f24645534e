import numpy as np
import pytest
import reference

from fastlr import LogisticRegression, load, load_svmlight


@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize("scale", [1, 1000])
def test_automatic_batch_descent_never_rises(scale, l1_ratio):
    X, y = reference.problem(classes=3)
    model = LogisticRegression(solver="gd", l1_ratio=l1_ratio, tol=0, max_iter=150).fit(
        X * scale, y
    )
    assert (np.diff([epoch["loss"] for epoch in model.history_]) <= 0).all()


@pytest.mark.parametrize(
    "settings", [{"solver": "gd"}, {"solver": "sgd"}, {"solver": "sgd", "average": True}]
)
@pytest.mark.parametrize("data", [reference.problem(2000), reference.text_like()])
def test_defaults_stop_near_the_optimum_even_on_sorted_rows(data, settings):
    X, y = data[0][data[1].argsort()], np.sort(data[1])
    models = LogisticRegression(**settings).fit(X, y), LogisticRegression().fit(X, y)
    reached, best = (reference.objective(X, y[:, None], m.coef_, m.intercept_, 1) for m in models)
    assert reached < 1.02 * best
    assert models[0].n_iter_ < 300
    assert np.isnan(models[0].gap_)


def test_a_large_sorted_matrix_is_as_good_as_a_shuffled_one():
    X, y = reference.text_like(20_000)
    values = []
    for order in np.arange(len(y)), y.argsort():
        model = LogisticRegression(solver="sgd", tol=0, max_iter=5).fit(X[order], y[order])
        values.append(reference.objective(X, y[:, None], model.coef_, model.intercept_, 1))
    assert values[1] < 1.005 * values[0]


def test_sgd_on_a9a(real_file):
    model = LogisticRegression(solver="sgd").fit(*load_svmlight(real_file("a9a")))
    assert (
        model.score(*load_svmlight(real_file("a9a.t"), n_features=123, zero_based=False)) >= 0.846
    )


@pytest.mark.parametrize("tol", [0, 1e-3])
def test_each_class_equals_its_binary_fit(tol):
    X, y = reference.problem(300, classes=18)
    settings = {"solver": "sgd", "tol": tol, "max_iter": 60}
    together = LogisticRegression(**settings).fit(X, y)
    for label in 0, 7, 17:
        alone = LogisticRegression(**settings).fit(X, y == label)
        np.testing.assert_allclose(together.coef_[label], alone.coef_[0], atol=1e-10)


@pytest.mark.parametrize("solver", ["sgd", "gd"])
def test_a_diverging_rate_is_named(solver):
    model = LogisticRegression(solver=solver, learning_rate=1e6, schedule="constant")
    with pytest.raises(ValueError, match="learning_rate=1000000"):
        model.fit(*reference.problem())
    assert not hasattr(model, "coef_")


def test_early_stopping_keeps_the_best_epoch():
    X, y = reference.problem(200, 150)
    settings = {"C": np.inf, "solver": "sgd", "early_stopping": True, "validation_fraction": 0.3}
    stopped = LogisticRegression(**settings, tol=0, n_iter_no_change=4).fit(X, y)
    assert stopped.n_iter_ < 100
    at_best = LogisticRegression(**settings, tol=0, max_iter=stopped.n_iter_ - 4).fit(X, y)
    np.testing.assert_array_equal(stopped.coef_, at_best.coef_)
    held_out = [epoch["validation_loss"] for epoch in stopped.history_]
    assert np.argmin(held_out) + 1 == at_best.n_iter_


@pytest.mark.parametrize(("classes", "multi_class"), [(2, "ovr"), (3, "ovr"), (3, "multinomial")])
def test_the_history_has_the_held_out_log_loss(tmp_path, classes, multi_class):
    X, y = reference.problem(300, classes=classes)
    settings = {"solver": "gd", "multi_class": multi_class, "tol": 0, "max_iter": 2}
    unmoved = LogisticRegression(**settings, learning_rate=1e-12, early_stopping=True).fit(X, y)
    unmoved.save(path := tmp_path / "model.fastlr")
    guessing = np.log(classes if multi_class == "multinomial" else 2)
    for model in unmoved, load(path):
        assert [x["validation_loss"] for x in model.history_] == pytest.approx([guessing] * 2)
    assert "validation_loss" not in LogisticRegression(**settings).fit(X, y).history_[0]
