"""The report of any run, as blocks and as a page. An adaptation's comes from its own folder."""

from typing import Any

from secure_dbfed.data.schema import Schema
from secure_dbfed.registry import ADAPT_TITLES, from_adaptation
from secure_dbfed.report.audit.summary import read_graded
from secure_dbfed.report.blocks import Blocks, Heading, Verdict
from secure_dbfed.report.description import describe_cohort, description_page, verdicts
from secure_dbfed.report.protection import privacy_verdict
from secure_dbfed.report.run import describe_run, evaluation_sections, run_page, run_verdicts
from secure_dbfed.store.description import DescriptionReport, is_description
from secure_dbfed.store.folder import RunFolder
from secure_dbfed.store.report import Report, RunReport, Section


def describe_report(content: Section) -> Blocks:
    """Of `train`, `adapt` or `evaluate`, for the terminal."""
    if is_description(content):
        yield from describe_cohort(content)
        return
    yield from (_of_adaptation(content, "describe_adaptation") or describe_run)(content)
    yield from evaluation_sections(Report.model_validate(content))


def verdicts_of(content: Section) -> list[Verdict]:
    """Those with which its page begins."""
    if is_description(content):
        return list(verdicts(DescriptionReport.model_validate(content)))
    if describe := _of_adaptation(content, "describe_adaptation"):
        found = [block for block in describe(content) if isinstance(block, Verdict)]
        return [*found, privacy_verdict(Report.model_validate(content).privacy)]
    return run_verdicts(RunReport.model_validate(content))


def setting_of(content: Section) -> str:
    return next(block.text for block in describe_report(content) if isinstance(block, Heading))


def page_of(folder: RunFolder) -> str:
    """With the audit's verdicts, since a page that is signed off must not hide a leak.

    They come from exact rows, so they stay out of a folder that may be handed on.
    """
    content, audit = folder.read_report(), [] if folder.is_split else read_graded(folder.audit)
    if is_description(content):  # with any units and meanings that have been filled in since
        schema = Schema.read(folder.schema) if folder.schema.exists() else None
        return description_page(content, schema)
    # The folders that `evaluate` and `report` write have no config.
    config = folder.config.read_text("utf-8") if folder.config.exists() else None
    if adapt_page := _of_adaptation(content, "adapt_page"):
        return str(adapt_page(content, config, folder.read_feature_plot(), audit))
    if "card" not in content:
        from secure_dbfed.results.card import found_in  # slow to import

        content = content | {"card": found_in(folder)}
    return run_page(content, config, audit)


def _of_adaptation(content: Section, name: str) -> Any:
    return content["method"] in ADAPT_TITLES and from_adaptation(f"report.page:{name}")
