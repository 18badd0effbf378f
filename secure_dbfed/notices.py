"""Warnings for people. Each has a code, which says how grave it is and who may read it."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Literal, NamedTuple, Self

from secure_dbfed.errors import listing
from secure_dbfed.parts import Part, Shared

Severity = Literal["high", "medium", "low"]
# What a notice follows from: the settings and the schema, the releases and the figures that a
# report states, or an exact look at the rows. The last kind never enters a report.
Basis = Literal["settings", "figures", "exact-rows"]

HOW_TO_MERGE = (
    "To merge groups, give their column a line such as merge = { Rest = ['B', 'C'] } in a --schema."
)


class Code(StrEnum):
    """The gravest first. Notices of one subject are shown as one paragraph."""

    severity: Severity
    basis: Basis
    subject: str | None

    def __new__(
        cls, code: str, severity: Severity, basis: Basis, subject: str | None = None
    ) -> Self:
        member = str.__new__(cls, code)
        member._value_ = code
        member.severity, member.basis, member.subject = severity, basis, subject
        return member

    SITE_CHECK_FAILED = "site-check-failed", "high", "figures"
    SITE_OUTWEIGHS = "site-outweighs", "high", "figures"
    COLLAPSED = "collapsed", "high", "figures", "model"
    RARE_OUTCOME = "rare-outcome", "high", "figures", "model"
    NO_BETTER_THAN_GUESSING = "no-better-than-guessing", "high", "figures", "model"
    RULE_GIVES_ONE_CLASS = "rule-gives-one-class", "high", "figures", "model"
    RULE_NOT_APPLIED = "rule-not-applied", "high", "figures", "target"
    TARGET_MISSED_IN_TRAINING = "target-missed-in-training", "high", "figures", "target"
    TARGET_MISSED = "target-missed", "high", "figures", "target"
    AIM_MISSED = "aim-missed", "high", "figures"
    ADAPTATION_MAY_HARM = "adaptation-may-harm", "high", "figures"
    SOURCE_ONLY_IS_BETTER = "source-only-is-better", "high", "figures"
    ONE_CLASS_ON_TARGET = "one-class-on-target", "high", "figures"
    DELTA_TOO_LARGE = "delta-too-large", "high", "figures"
    TARGET_GIVEN_AWAY = "target-given-away", "high", "figures"  # never in a private run
    CHANGED_COLUMNS = "changed-columns", "high", "figures"  # of the rows given to `evaluate`
    SITE_BELOW_CHANCE = "site-below-chance", "high", "exact-rows"
    INPUTS_DRIFTED = "inputs-drifted", "high", "figures"
    TESTED_ON_TRAINING_ROWS = "tested-on-training-rows", "high", "settings"
    SITES_DISAGREE = "sites-disagree", "high", "figures"
    SUM_OF_FEW_SITES = "sum-of-few-sites", "high", "settings"
    POOLED = "pooled", "high", "settings"
    RUN_FAILED = "run-failed", "high", "settings"
    EARLIER_RELEASE = "earlier-release", "high", "figures"  # of unknown gravity

    DBFED_WIDENED_GAP = "dbfed-widened-gap", "medium", "figures"
    PROTECTED_INPUTS = "protected-inputs", "medium", "settings"
    UPDATES_SHOW_GROUPS = "updates-show-groups", "medium", "settings"
    FILE_WITHOUT_GROUPS = "file-without-groups", "medium", "settings", "no group"
    ROWS_WITHOUT_GROUP = "rows-without-group", "medium", "figures", "no group"
    ONE_GROUP = "one-group", "medium", "figures", "test rows"
    GROUPS_WITHOUT_ERRORS = "groups-without-errors", "medium", "figures", "test rows"
    EMPTY_GROUPS = "empty-groups", "medium", "figures", "test rows"
    UNMEASURED_GROUPS = "unmeasured-groups", "medium", "figures", "test rows"
    TINY_GROUPS = "tiny-groups", "medium", "figures", "test rows"
    EMPTY_CELLS = "empty-cells", "medium", "figures", "test rows"
    THIN_CELLS = "thin-cells", "medium", "figures", "test rows"
    NOISY_TEST_COUNTS = "noisy-test-counts", "medium", "figures", "test rows"
    GROUPS_NOT_DEBIASED = "groups-not-debiased", "medium", "figures", "training rows"
    GROUPS_OUTSIDE_RULE = "groups-outside-rule", "medium", "figures", "training rows"
    UNCERTAIN_RULE = "uncertain-rule", "medium", "figures", "training rows"
    SITES_LACK_GROUPS = "sites-lack-groups", "medium", "figures", "training rows"
    AIM_UNCERTAIN = "aim-uncertain", "medium", "figures"
    DOUBTFUL_SHARE = "doubtful-share", "medium", "figures"
    SITE_LACKS_COLUMN = "site-lacks-column", "medium", "figures"
    SITE_WAS_ABSENT = "site-was-absent", "medium", "settings"
    ENDED_WITHOUT_SITES = "ended-without-sites", "medium", "settings"
    FIRST_WEIGHTS_FROM_OTHER_ROWS = "first-weights-from-other-rows", "medium", "settings"
    FEW_VALIDATION_ROWS = "few-validation-rows", "medium", "figures"
    RULE_FOR_OTHER_GROUPS = "rule-for-other-groups", "medium", "settings"
    OWN_CALIBRATION = "own-calibration", "medium", "settings"
    REPEATED_IDENTIFIER = "repeated-identifier", "medium", "exact-rows"
    EMPTY_COLUMNS = "empty-columns", "medium", "exact-rows"

    FORFEITED_ROUNDS = "forfeited-rounds", "low", "settings"
    COLUMNS_LEFT_OUT = "columns-left-out", "low", "settings"
    NOISY_SCHEMA = "noisy-schema", "low", "figures", "schema"
    SYNTHETIC_GROUPS = "synthetic-groups", "low", "settings"
    PART_OF_SWEEP = "part-of-sweep", "low", "settings"
    METRIC_FAILED = "metric-failed", "low", "settings"
    PERSON_COLUMN_MISSING = "person-column-missing", "low", "settings"
    UNSEEN_GROUPS = "unseen-groups", "low", "figures"
    UNSCORED_TARGET_ROWS = "unscored-target-rows", "low", "figures"
    NOTICES_OF_SINGLE_RUNS = "notices-of-single-runs", "low", "figures"
    ROWS_LEFT_OUT = "rows-left-out", "low", "exact-rows"
    DAMAGED_DATA_SET = "damaged-data-set", "low", "exact-rows"


class Exact(NamedTuple):
    """Words that could point to a few people, and what a page says in their place."""

    words: str
    on_a_page: str = ""


class Notice(Part):
    code: Shared[Code]
    severity: Shared[Severity]
    text: Shared[str]
    details: str | None = None  # the text with its exact figures and small cells, if it has any
    about: Shared[str | None] = None  # the site or the run, where each has a model of its own

    @classmethod
    def of(cls, code: Code, *words: str | Exact) -> "Notice":
        text = "".join(one.on_a_page if isinstance(one, Exact) else one for one in words)
        whole = "".join(one.words if isinstance(one, Exact) else one for one in words)
        details = None if whole == text else whole
        return cls(code=code, severity=code.severity, text=text, details=details, about=None)

    @property
    def may_be_shared(self) -> bool:
        return self.code.basis != "exact-rows"

    def of_one(self, name: str) -> "Notice":
        return self.model_copy(update={"about": ": ".join(filter(None, (name, self.about)))})

    def wording(self, *, exact: bool) -> str:
        text = self.details if exact and self.details else self.text
        return f"{self.about}: {text}" if self.about else text

    def __str__(self) -> str:
        return self.wording(exact=True)


def gravest_first(notices: Iterable[Notice]) -> list[Notice]:
    order = list(Code)
    return sorted(notices, key=lambda notice: order.index(notice.code))


def paragraphs(notices: Iterable[Notice], *, exact: bool) -> list[str]:
    """The gravest first. What many sites' own models have in common is said once."""
    alike: dict[tuple[Code, str], list[Notice]] = {}
    for one in gravest_first(notices):
        words = one.text if one.about and one.code.subject == "model" else one.wording(exact=exact)
        alike.setdefault((one.code, words), []).append(one)
    by_subject: dict[object, list[str]] = {}
    for key, (first, *rest) in alike.items():
        others = [one.about for one in rest if one.about]
        text = first.wording(exact=exact) + f" Likewise {listing(others)}." * bool(others)
        by_subject.setdefault(first.code.subject or key, []).append(text)
    return [" ".join(texts) for texts in by_subject.values()]
