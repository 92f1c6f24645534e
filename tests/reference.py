"""Plain dense NumPy versions of what the kernels do, and small problems to try them on."""

import numpy as np
import scipy.sparse as sp
from scipy.optimize import minimize
from scipy.special import expit, logsumexp, softmax


def problem(rows=120, columns=15, classes=2, density=0.4, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((rows, columns)) * (rng.random((rows, columns)) < density)
    y = (X @ rng.standard_normal((columns, classes)) + rng.gumbel(size=(rows, classes))).argmax(1)
    y[:classes] = np.arange(classes)
    return sp.csr_matrix(X), y


def text_like(rows=3000, columns=5000, classes=2, seed=0):
    """Unit rows over many columns, on which `solver="auto"` takes SDCA."""
    rng = np.random.default_rng(seed)
    words = (columns ** rng.random(rows * 50)).astype(np.int32) - 1
    X = sp.csr_matrix((np.log(words + 2), words, np.arange(rows + 1) * 50), (rows, columns))
    X.sum_duplicates()
    X = sp.csr_matrix(X.multiply(1 / sp.linalg.norm(X, axis=1)[:, None]))
    scores = X @ rng.standard_normal((columns, classes))
    return X, (scores - scores.mean(axis=0) + 0.2 * rng.gumbel(size=scores.shape)).argmax(axis=1)


def many_labels(rows=1500, labels=300, columns=900, each=1, seed=0):
    """Long-tailed labels, in families of ten that share some words. y has a label a row, or is a
    sparse 0/1 matrix with up to `each`."""
    rng = np.random.default_rng(seed)
    ids = (labels * rng.random((rows, each)) ** 2).astype(int)
    ids[:labels, 0] = np.arange(labels)[:rows]
    own = ids[:, :, None] * 5 + rng.integers(5, size=(rows, each, 3))
    family = ids[:, :, None] // 10 * 4 + rng.integers(4, size=(rows, each, 3)) + 5 * labels
    words = np.c_[own.reshape(rows, -1), family.reshape(rows, -1)] * 7919 % columns
    words = np.c_[words, (columns ** rng.random((rows, 4))).astype(int) - 1]
    X, Y = (
        sp.csr_matrix((np.ones(a.size), (np.repeat(np.arange(rows), a.shape[1]), a.ravel())), shape)
        for a, shape in ((words, (rows, columns)), (ids, (rows, labels)))
    )
    X = sp.csr_matrix(X.multiply(1 / sp.linalg.norm(X, axis=1)[:, None]))
    return X, ids[:, 0] if each == 1 else Y.sign()


def as_texts(X):
    return [" ".join(f"w{j}" for j in row) for row in np.split(X.indices, X.indptr[1:-1])]


def tree_table(tree, number=0):
    """(slots, features): the weights that lead to each slot of one tree."""
    shape, (features, counts, children, values) = tree.shape, tree.weights
    nodes = np.repeat(np.repeat(np.arange(len(tree.node_sizes)), tree.node_sizes), counts)
    own = nodes // shape.nodes == number
    table = np.zeros((shape.nodes + shape.labels, tree.n_features))
    slots = shape.first_children[nodes % shape.nodes] + children
    table[slots[own], np.repeat(features, counts)[own]] = values[own]
    return table


def tree_paths(tree, X, number=0):
    """(rows, slots): Σ ln σ(z) down to each slot."""
    paths = -np.logaddexp(0, -(X @ tree_table(tree, number).T + tree.intercepts[number]))
    paths[:, 0] = 0
    for slot, parent in enumerate(tree.shape.parents):
        paths[:, slot] += paths[:, parent]
    return paths


def tree_scores(tree, X):
    scores = np.zeros((X.shape[0], tree.shape.labels))
    for number, labels in enumerate(tree.labels):
        scores[:, labels] += tree_paths(tree, X, number)[:, tree.shape.nodes :]
    return scores / len(tree.labels) - tree.tau * np.log(np.maximum(tree.label_rows, 1))


def labelled_texts(rows=120, seed=0):
    rng = np.random.default_rng(seed)
    topics = {
        "food": ["bread", "café", "soup", "tasty", "oven"],
        "sport": ["goal", "team", "match", "runner", "coach"],
        "travel": ["train", "hotel", "ticket", "beach", "map"],
    }
    filler = ["the", "a", "very", "today", "we", "saw", "and", "it", "was", "good"]
    labels = [list(topics)[k % 3] for k in range(rows)]
    words = ([*rng.choice(topics[label], 2), *rng.choice(filler, 5)] for label in labels)
    return [" ".join(rng.permutation(some)) for some in words], labels


def targets(y):
    classes = np.unique(y)
    return (y[:, None] == (classes[1:] if len(classes) == 2 else classes)).astype(float)


def loss_and_residual(Z, Y, weights, multinomial):
    """The loss of each class (one number under softmax), and its derivative in the scores."""
    if multinomial:
        loss = weights @ (logsumexp(Z, axis=1) - (Z * Y).sum(axis=1))
        return np.array([loss]), weights[:, None] * (softmax(Z, axis=1) - Y)
    return weights @ np.logaddexp(0, np.where(Y, -Z, Z)), weights[:, None] * (expit(Z) - Y)


def objective(X, Y, coef, intercept, C, l1_ratio=0.0, weights=None, multinomial=False):
    weights = np.ones(len(Y)) if weights is None else weights
    coef = np.asarray(coef, float)
    loss, _ = loss_and_residual(X.astype(float) @ coef.T + intercept, Y, weights, multinomial)
    penalty = (1 - l1_ratio) / 2 * (coef**2).sum(axis=1) + l1_ratio * np.abs(coef).sum(axis=1)
    return C * loss + (penalty.sum() if multinomial else penalty)


def optimum(X, Y, C, l1_ratio=0.0, weights=None, multinomial=False, fit_intercept=True):
    """By L-BFGS-B on w = u − v with u, v ≥ 0, which makes the L1 term smooth."""
    weights = np.ones(len(Y)) if weights is None else weights
    classes, columns = Y.shape[1], X.shape[1]

    def split(x):
        u, v = x[:-classes].reshape(2, classes, columns)
        return u - v, x[-classes:] * fit_intercept

    def value_and_gradient(x):
        coef, intercept = split(x)
        loss, residual = loss_and_residual(X @ coef.T + intercept, Y, C * weights, multinomial)
        smooth = ((X.T @ residual).T + (1 - l1_ratio) * coef).ravel()
        value = loss.sum() + (1 - l1_ratio) / 2 * (coef**2).sum() + l1_ratio * x[:-classes].sum()
        return value, np.r_[l1_ratio + smooth, l1_ratio - smooth, residual.sum(0) * fit_intercept]

    bounds = [(0, None)] * (2 * classes * columns) + [(None, None)] * classes
    settings = {"ftol": 1e-16, "gtol": 1e-10, "maxiter": 5000}
    best = minimize(
        value_and_gradient, np.zeros(len(bounds)), jac=True, bounds=bounds, options=settings
    )
    return objective(X, Y, *split(best.x), C, l1_ratio, weights, multinomial)


def sgd(X, Y, rate, epochs, C=np.inf, weights=None, loss="logistic", average=False):
    """Rows in order. Returns (coef, intercept)."""
    weights = np.ones(len(Y)) if weights is None else weights
    w, b = np.zeros((Y.shape[1], X.shape[1])), np.zeros(Y.shape[1])
    iterates = []
    for _ in range(epochs):
        for x, y, weight in zip(X, Y, weights / weights.mean(), strict=True):
            z = w @ x + b
            if loss == "perceptron":
                error = (1 - 2 * y) * ((2 * y - 1) * z <= 0)
            else:
                error = weight * ((softmax(z) if loss == "softmax" else expit(z)) - y)
            w = w - rate * (np.outer(error, x) + w / (C * weights.sum()))
            b = b - rate * error
            iterates.append((w, b))
    return [np.mean(each, axis=0) for each in zip(*iterates, strict=True)] if average else (w, b)


def gradient_descent(X, Y, rate, epochs, C=np.inf):
    w, b = np.zeros((Y.shape[1], X.shape[1])), np.zeros(Y.shape[1])
    for _ in range(epochs):
        error = expit(X @ w.T + b) - Y
        w, b = w - rate * (error.T @ X + w / C) / len(X), b - rate * error.mean(axis=0)
    return w, b
