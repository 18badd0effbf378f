"""From a config, and any data given in Python, to a federation's rows."""

from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import TensorDataset

from secure_dbfed.config.defaults import DEFAULT_CLIENTS, image_size, wants_fine_inputs
from secure_dbfed.config.reading import column_choices, read_options
from secure_dbfed.config.settings import TrainConfig
from secure_dbfed.data import adult
from secure_dbfed.data.examples import Dataset, Notices
from secure_dbfed.data.images.dataset import (
    PATH_COLUMN,
    find_image_column,
    image_dataset,
    named_dataset,
)
from secure_dbfed.data.partitions import Split
from secure_dbfed.data.people import check_overlap
from secure_dbfed.data.reading import read_table
from secure_dbfed.data.roles import with_group_columns
from secure_dbfed.data.schema import Schema, require_shareable
from secure_dbfed.data.site_names import name_sites
from secure_dbfed.data.survey import Survey
from secure_dbfed.data.tabular import tabular_dataset
from secure_dbfed.data.tensors import is_array, is_triple, tensor_dataset
from secure_dbfed.errors import InputError
from secure_dbfed.models.custom import CustomModel
from secure_dbfed.runs.callbacks import Callbacks
from secure_dbfed.runs.survey import PrivateSurveyor
from secure_dbfed.store.report import PrivacyTotal


@dataclass(frozen=True)
class Supplied:
    """What a Python caller passes beside the config, and a run folder cannot hold."""

    data: Any = None  # in an adaptation, the sources
    test: Any = None  # and there, the targets
    model: CustomModel | None = None
    callbacks: Callbacks = field(default_factory=Callbacks)
    sweep_total: PrivacyTotal | None = None  # from the sweep that the run is part of


def load_dataset(
    config: TrainConfig,
    supplied: Supplied,
    schema: Schema | None = None,
    site: str | None = None,
    survey: Survey | None = None,
) -> tuple[TrainConfig, Dataset]:
    """The rows, and the config with what they settle. `schema` replaces the config's.

    With `site`, they are that one site's part of a federation across machines.
    A run that has begun passes its `survey`, and then nothing is released again.
    """
    if supplied.data is not None and (config.data or config.dataset):
        raise InputError("The data is given twice. Leave it out of the config, or omit data=.")
    test = config.test if supplied.test is None else supplied.test
    if test is not None and config.chooses_test_rows:
        raise InputError("--test-site and --test-after choose the test rows. Leave out test=.")
    split = split_of(config, site, survey)
    schema = schema_of(config, schema, split)
    if config.dataset in (None, "adult"):
        dataset, column = _from_sources(config, supplied.data, test, schema, split)
    elif (
        len(config.data) > 1
        or test is not None
        or config.schema_file
        or config.image_column not in (None, PATH_COLUMN)
    ):
        raise InputError(
            f"--dataset {config.dataset} has its own columns and test rows. Give one --data "
            "folder, and leave out --test, --schema and --image-column."
        )
    else:
        column = PATH_COLUMN
        dataset = named_dataset(
            config.dataset,
            config.data[0] if config.data else None,
            column_choices(config),
            split,
            size=image_size(config),
            all_races=config.all_races,
            options=read_options(config, None),
        )
    if config.clients not in (None, sites := len(dataset.clients) + bool(dataset.test_site)):
        raise InputError(
            f"--clients is {config.clients}, but the data itself names {sites} sites. "
            "Leave out --clients."
        )
    check_overlap(dataset, refuse=bool(split.surveyor))
    if column is None:
        return config, dataset
    return config.changed(image_column=column, image_size=dataset.test.inputs.shape[-1]), dataset


def split_of(config: TrainConfig, site: str | None = None, survey: Survey | None = None) -> Split:
    surveyor = None
    if config.dp_epsilon is not None and survey is None:
        surveyor = PrivateSurveyor(config.dp_epsilon, config.dp_delta, config.describes)
    clients, share = config.clients or DEFAULT_CLIENTS, config.validation_share
    return Split(
        clients,
        config.alpha,
        config.seed,
        site,
        share,
        surveyor,
        survey,
        config.test_site,
        config.describes,
    )


def schema_of(config: TrainConfig, given: Schema | None, split: Split) -> Schema | None:
    schema = given or (Schema.read(config.schema_file) if config.schema_file else None)
    if split.surveyor and schema and not config.init_from:  # whose weights need their own
        require_shareable(schema)
    return schema


def _from_sources(
    config: TrainConfig, data: Any, test: Any, schema: Schema | None, split: Split
) -> tuple[Dataset, str | None]:
    """The rows, and the column of image paths if there is one."""
    if data is None and not config.data:
        name, sites = "adult", {"adult": adult.TRAIN}
        if test is None and not (config.chooses_test_rows or config.describes):
            test = adult.TEST
        schema = schema or Schema.read(adult.SCHEMA)
    elif config.dataset:
        raise InputError(f"--dataset {config.dataset} is embedded. Leave out it or --data.")
    else:
        sites = name_sites(config.data if data is None else data)
        name = ", ".join(path.name for path in config.data) or "given in Python"

    if len(sites) > 1 and config.partition != "iid":
        raise InputError("Each --data file is already a site. Leave out --partition.")
    if all(map(is_triple, sites.values())):
        if column_choices(config).person:
            raise InputError(
                "Tensors have no columns for person to name. Pass (inputs, labels, groups, people)."
            )
        if config.test_after:
            raise InputError("Tensors have no columns for test_after to name. Pass test= instead.")
        if config.partition_column:
            raise InputError("Tensors have no columns. Pass one triple for each site instead.")
        return tensor_dataset(
            sites, test, config.positive_label, split, classes=config.classes, groups=config.groups
        ), None

    if any(is_array(source) or isinstance(source, TensorDataset) for source in sites.values()):
        raise InputError("Pass tensors as one tuple of three: data=(inputs, labels, groups).")
    if config.classes or config.groups:
        raise InputError("--classes and --groups are for tensors. List a table's in a schema.")
    options = read_options(config, schema, old=split.by_position)
    tables = {site: read_table(source, options, site) for site, source in sites.items()}
    test_table = None if test is None else read_table(test, options, "the test data")
    if test is adult.TEST and test_table:
        test_table.notes.clear()  # its first line is a comment, which is no news to anyone
    lacking, first = Notices(), next(iter(tables.values()))
    sensitive = [
        column
        for column in config.sensitive or (schema.sensitive if schema else ())
        if split.site or any(column in table for table in tables.values())  # or it is misspelt
    ]
    tables = {site: with_group_columns(one, sensitive, lacking) for site, one in tables.items()}
    test_table = test_table and with_group_columns(test_table, sensitive, lacking)
    arguments = name, tables, test_table, schema, column_choices(config), split
    column = config.image_column or find_image_column(first, config.drop, private=split.is_private)
    if column is None:
        dataset = tabular_dataset(*arguments, fine_inputs=wants_fine_inputs(config))
    else:
        dataset = image_dataset(*arguments, column=column, size=image_size(config))
    dataset.notices.warnings += lacking.warnings
    return dataset, column
