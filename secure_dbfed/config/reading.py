"""What a config says about reading a table. Drafting a schema needs this, and no torch."""

from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data.preparation import ColumnChoices
from secure_dbfed.data.reading import ReadOptions
from secure_dbfed.data.schema import Schema


def read_options(config: TrainConfig, schema: Schema | None, *, old: bool = False) -> ReadOptions:
    """An `old` run began in a release that took every row for data, and must keep its rows."""
    names = config.columns or (schema.names if schema else ())
    extra_rows = (1, 0) if old else (config.header_rows, config.footer_rows)
    return ReadOptions(config.encoding, config.decimal, config.sheet, names, *extra_rows)


def column_choices(config: TrainConfig) -> ColumnChoices:
    by_row = config.person == "none"
    return ColumnChoices(
        target=config.target,
        sensitive=config.sensitive,
        drop=config.drop,
        bins=config.bins,
        missing=config.missing,
        positive_label=config.positive_label,
        partition=config.partition_column,
        person=None if by_row else config.person,
        by_row=by_row,
        boundary=config.boundary,
    )
