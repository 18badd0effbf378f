"""Metrics that a Python caller adds to a report."""

import logging
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, signature
from typing import Any

import numpy as np

from secure_dbfed.errors import InputError, listing
from secure_dbfed.fairness.assessment import number
from secure_dbfed.models.predictor import predictor_of
from secure_dbfed.models.spec import ModelSpec
from secure_dbfed.notices import Code, Notice
from secure_dbfed.store.fit import Scored

_log = logging.getLogger(__name__)

Metrics = Mapping[str, Callable[..., float]]
Models = Sequence[tuple[ModelSpec, Scored]]  # one, or in a local run one for each client

# What a metric gets beside the labels and the predictions, by the name of its parameter.
_EXTRAS = ("groups", "sensitive_features", "probabilities")


class OwnMetrics:
    """Checked at once, so that a wrong call spends no budget."""

    def __init__(self, metrics: Metrics | None) -> None:
        if not isinstance(metrics or {}, Mapping):
            raise InputError("metrics= takes functions by name, as in {'f1': f1_score}.")
        self._metrics = {str(n): (one, _extras(n, one)) for n, one in (metrics or {}).items()}

    def __bool__(self) -> bool:
        return bool(self._metrics)

    def values(
        self, models: Models, warnings: list[Notice], groups: Sequence[str] = ()
    ) -> dict[str, float | None]:
        """A failure adds to `warnings`, and never loses the run."""
        if not self:
            return {}
        given = [_arguments(spec, rows, groups or spec.groups) for spec, rows in models]
        values: dict[str, float | None] = {}
        for name, (function, extras) in self._metrics.items():
            try:
                each = [_applied(function, extras, *one) for one in given]
                values[name] = number(np.mean([float(value) for value in each]))
            except Exception as error:
                # Its message may quote a row, so it stays out of the report.
                _log.warning("The metric %r failed: %s", name, error)
                text = f"The metric {name!r} failed with {type(error).__name__}."
                warnings.append(Notice.of(Code.METRIC_FAILED, text))
                values[name] = None
        return values


def _applied(
    function: Callable[..., float],
    extras: Sequence[str],
    pair: Sequence[np.ndarray],
    more: Mapping[str, np.ndarray],
) -> float:
    """A metric that takes the groups gets only the rows that have one."""
    rows = more["groups"] != "" if {*extras} & {*_EXTRAS[:2]} else slice(None)
    return function(*(one[rows] for one in pair), **{name: more[name][rows] for name in extras})


def _arguments(
    spec: ModelSpec, rows: Scored, groups: Sequence[str]
) -> tuple[tuple[np.ndarray, np.ndarray], dict[str, np.ndarray]]:
    named, probabilities = (
        np.array([*groups, ""])[rows.groups],
        predictor_of(spec).predict_proba(rows.logits),
    )
    extras = dict(zip(_EXTRAS, (named, named, probabilities), strict=True))
    return (spec.labels[rows.labels], spec.labels[rows.predictions(spec)]), extras


def _extras(name: str, function: Any) -> list[str]:
    try:
        parameters = signature(function)
        further = list(parameters.parameters.values())[2:]
        extras = [p.name for p in further if p.name in _EXTRAS and p.kind != Parameter.VAR_KEYWORD]
        parameters.bind(None, None, **dict.fromkeys(extras))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The metric {name!r} must be a function of (labels, predictions), and may also name "
            f"{listing(_EXTRAS)} as parameters: {error}."
        ) from error
    return extras
