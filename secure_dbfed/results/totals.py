"""What several runs on the same rows have spent together, from their reports."""

import math
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from pathlib import Path

from secure_dbfed.core.release import SCHEMA, Release, with_extras
from secure_dbfed.core.sharing import colluders_assumed
from secure_dbfed.data.examples import Dataset
from secure_dbfed.data.schema import Schema
from secure_dbfed.store.report import PrivacyReport, PrivacyTotal, Section, Training


def trainings_behind(report: Section, path: Path) -> list[Training]:
    """The run's own training, after those that its first weights came from."""
    # A report from before runs had ids is told by its folder. A sweep's rules share a training.
    source = path.resolve().with_name(report.get("derived_from") or path.resolve().name)
    if not report["privacy"]:
        return [Training(id=str(source), name=source.name, unit=None)]
    privacy = PrivacyReport(**report["privacy"])
    own = training_of(privacy, source.name, str(source))
    if (total := privacy.total) and total.sweep and total.epsilon is not None:
        # It was picked from a sweep, whose total has the schema's cost in it.
        spent = total.model_dump(include={"epsilon", "delta", "runs"})
        return [own.model_copy(update=spent | {"sweep": total.id})]
    return [*privacy.earlier_runs, own]


def training_of(privacy: PrivacyReport, name: str, otherwise_id: str = "") -> Training:
    each = (own for client in privacy.clients for own in client.parts.values())
    extras = privacy.extra_epsilon, privacy.extra_delta
    return Training(
        id=privacy.id or otherwise_id,
        name=name,
        unit=privacy.unit,
        epsilon=privacy.epsilon,
        delta=privacy.delta,
        releases=tuple(dict.fromkeys(with_extras(own, *extras) for own in each)),
    )


def drafts_behind(dataset: Dataset, earlier: Schema | None = None) -> list[Training]:
    """What was spent elsewhere on the run's schema, unless it came with the `earlier` weights."""
    if not ((schema := dataset.schema) and (draft := schema.private_draft)):
        return []
    is_own = math.isclose(draft.noise_multiplier, dataset.survey.schema_noise or 0)
    if is_own or (earlier and earlier.private_draft == draft):
        return []
    from secure_dbfed.core.composition import compose  # slow to import

    release = Release(
        what=SCHEMA,
        noise_multiplier=draft.noise_multiplier,
        sample_rate=1,
        count=1,
        threshold_delta=draft.threshold_delta,
    )
    # Another run's draft has no id or ε of its own, so they follow from its content and noise.
    digest = sha256(schema.without_words().to_toml().encode()).hexdigest()[:16]
    delta = draft.delta or 10 * draft.threshold_delta
    return [
        Training(
            id=f"schema {draft.id or digest}",
            name="the schema",
            unit=draft.unit,
            epsilon=draft.epsilon or compose([release], delta - draft.threshold_delta).epsilon,
            delta=delta,
            releases=((release,),),
        )
    ]


def total_of(trainings: Iterable[Training]) -> PrivacyTotal:
    distinct = list({one.sweep or one.id: one for one in trainings}.values())
    runs = sum(one.runs for one in distinct)
    if reason := _why_no_total(distinct):
        return PrivacyTotal(runs=runs, epsilon=None, no_guarantee=reason)
    # Each run may have been planned after seeing the others, which only the plain sum allows for.
    epsilon, delta = sum(one.epsilon for one in distinct), sum(one.delta for one in distinct)
    colluders = colluders_assumed(r for one in distinct for own in one.releases for r in own)
    return PrivacyTotal(
        runs=runs,
        epsilon=epsilon,
        delta=delta,
        epsilon_sum=epsilon,
        delta_sum=delta,
        **({"colluding_sites": colluders} if colluders else {}),
    )


def total_of_reports(reports: Mapping[Path, Section]) -> PrivacyTotal:
    each = (trainings_behind(report, path) for path, report in reports.items())
    return total_of(one for trainings in each for one in trainings)


def _why_no_total(trainings: Sequence[Training]) -> str | None:
    if exposed := [one.name for one in trainings if one.unit is None]:
        return f"{', '.join(map(repr, exposed))} had no differential privacy"
    if len({one.unit for one in trainings}) > 1:
        return "ε is for a person in some of them and for a row in others, which do not add up"
    return None
