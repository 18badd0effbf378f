"""A finished run as a scikit-learn classifier."""

from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags

from secure_dbfed.inference.in_use import ModelInUse, Predictions
from secure_dbfed.inference.new_rows import Reading


class RunClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Get one from `Run.estimator`. It is already fitted, and `fit` and `clone` keep it so.

    It takes a data frame, or an array whose columns are `feature_names_in_`.
    """

    def __init__(self, model: ModelInUse, reading: Reading) -> None:
        self.model, self.reading = model, reading

    @property
    def classes_(self) -> np.ndarray:
        """Sorted, whatever the schema's order: scikit-learn's scorers rely on that."""
        return np.sort(self.model.spec.labels)

    @property
    def feature_names_in_(self) -> np.ndarray:
        if not (names := self.model.reader.needed_columns()):
            raise AttributeError("A run on tensors has no column names.")
        return np.array(names, object)

    @property
    def n_features_in_(self) -> int:
        return len(self.model.reader.needed_columns()) or self.model.spec.input_shape[0]

    def fit(self, X: Any = None, y: Any = None, **ignored: Any) -> Self:
        """Changes nothing: training again would need the sites, and more ε."""
        return self

    def predict(self, X: Any) -> np.ndarray:
        return self._apply(X, decide=True).labels()

    def predict_proba(self, X: Any) -> np.ndarray:
        return self._apply(X, decide=False).probabilities()[:, np.argsort(self.model.spec.labels)]

    def __sklearn_tags__(self) -> Tags:
        """Tools such as feature selectors refuse text and NaN unless these allow them."""
        tags, is_table = super().__sklearn_tags__(), bool(self.model.reader.needed_columns())
        tags.input_tags.string = tags.input_tags.categorical = is_table
        tags.input_tags.allow_nan = is_table and self.model.spec.images is None
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_clone__(self) -> Self:
        return self

    def _apply(self, rows: Any, *, decide: bool) -> Predictions:
        names = self.model.reader.needed_columns()
        rows = np.array(rows, object) if isinstance(rows, list) else rows
        if names and isinstance(rows, np.ndarray) and rows.shape[1:] == (len(names),):
            rows = pd.DataFrame(rows, columns=names).infer_objects()
        return self.model.apply(rows, self.reading, decide=decide)
