"""Start from the weights of an earlier run, whose ε then counts towards the total."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from secure_dbfed.config.settings import TrainConfig, option
from secure_dbfed.data.examples import Dataset
from secure_dbfed.data.schema import POOLED, Schema
from secure_dbfed.errors import InputError, listing
from secure_dbfed.models.spec import RESNETS, ModelSpec, Weights
from secure_dbfed.notices import Code, Notice
from secure_dbfed.results.totals import trainings_behind
from secure_dbfed.storage import read_document
from secure_dbfed.store.folder import DAMAGED, RunFolder
from secure_dbfed.store.model import StoredModel
from secure_dbfed.store.report import Section, Training

_log = logging.getLogger(__name__)

_LAYOUT = ("freeze_backbone", "feature_depths", "train_last_blocks")
_INHERITED = ("model", "monotone", "pretrained", "image_size", "augment", *_LAYOUT)
# What must be equal for the weights to fit and to mean the same, and the option behind each.
_SAME = {
    "network": "--model",
    "classes": "the classes",
    "groups": "the groups",
    "encoding_digest": "the columns",
    "input_shape": "the inputs",
    "slices": "--method",
    "group_outputs": "--fair",
    "frozen_backbone": "--augment, which decides whether frozen features are cached",
    "norm": "--dp-epsilon, which decides a backbone's normalisation",
}


@dataclass(frozen=True)
class EarlierRun:
    folder: RunFolder
    report: Section
    model: StoredModel

    @classmethod
    def read(cls, path: Path) -> "EarlierRun":
        folder = RunFolder(path)
        earlier = cls(folder, folder.read_report(), StoredModel.read(folder.model))
        if earlier.model.spec.clients or earlier.model.spec.adaptation:
            raise InputError(
                f"{path} is a run of {earlier.report['method']}, and --init-from needs one "
                "federation's shared model. Give a run of train or join."
            )
        return earlier

    @property
    def schema(self) -> Schema | None:
        """The weights mean something only under the encoding that they were trained with."""
        path = self.folder.schema
        return read_document(path, Schema, DAMAGED) if path.exists() else None

    @property
    def trainings(self) -> list[Training]:
        return trainings_behind(self.report, self.folder.path)

    def inherited(self, stated: TrainConfig) -> TrainConfig:
        """The earlier run's network, where the user has named none."""
        used: dict[str, Any] = {name: self.report["training"].get(name) for name in _INHERITED}
        if used["pretrained"]:
            used["feature_depths"] = used["feature_depths"] or 1
        # Only trained weights are taken over, so the same ones must be trained again.
        self._refuse(
            [option(n) for n in _LAYOUT if getattr(stated, n) and getattr(stated, n) != used[n]]
        )
        open_ = {name: value for name, value in used.items() if not getattr(stated, name)}
        if stated.group_priors is None:  # further rounds without them would undo them
            open_["group_priors"] = self.report["training"].get("group_priors")
        if (spec := self.model.spec).encoding_digest is None:  # tensors have no schema to say it
            open_["classes"] = stated.classes or len(spec.classes)
            open_["groups"] = stated.groups or (None if POOLED in spec.groups else len(spec.groups))
        return stated.changed(**open_, fine_inputs=False)  # its schema has all the knots it needs

    def fitting(self, spec: ModelSpec) -> ModelSpec:
        own = self.model.spec
        has_norms = (own.backbone or own.network in RESNETS) and not own.frozen_backbone
        same = (name for name in _SAME if name != "norm" or has_norms)
        self._refuse([_SAME[n] for n in same if getattr(spec, n) != getattr(own, n)])
        # What is frozen comes from the pretrained weights again, so they must be the same.
        return spec.model_copy(
            update={"common_head": own.common_head, "pretrained_digest": own.pretrained_digest}
        )

    def _refuse(self, differing: list[str]) -> None:
        if differing:
            raise InputError(
                f"The weights in {self.folder.path} do not fit this run, which differs in "
                f"{listing(differing)}. Make them agree, or leave out {option('init_from')}."
            )

    def weights(self, like: Weights) -> Weights:
        arrays = self.model.arrays
        if any(name not in arrays or arrays[name].shape != v.shape for name, v in like.items()):
            raise InputError(f"{self.model.path} does not fit the network. Pass the same model=.")
        return {name: arrays[name].copy() for name in like}

    def _had(self, dataset: Dataset) -> bool:
        if not (self.folder.has_private and self.folder.manifest.exists()):
            return False
        return self.folder.read_manifest().data_fingerprint.startswith(dataset.fingerprint())

    def noted_in(self, dataset: Dataset, *, is_private: bool) -> Dataset:
        notices, name = dataset.notices, self.folder.path.name
        warnings, not_covered = list(notices.warnings), list(notices.not_covered)
        if not self._had(dataset):
            text = (
                f"Training starts from the weights of {name!r}, which may have had other rows or "
                "another split. Any test row that it trained on flatters this model."
            )
            if dataset.held_back:
                text += (
                    " Any held-back row that it trained on makes the recall fall short of its aim. "
                    "To avoid that, give both runs an aim for recall."
                )
            if is_private:  # whether two files are equal is an exact fact about their rows
                _log.warning("%s", text)
            else:
                warnings.append(Notice.of(Code.FIRST_WEIGHTS_FROM_OTHER_ROWS, text))
        not_covered.append(f"the first weights, from the run {name!r}: see the total over both")
        not_covered.append(
            "rows that an earlier run tested or validated on, even if this run trains on them: "
            "their figures may be exact, and may have chosen the first weights"
        )
        return replace(
            dataset, notices=replace(notices, warnings=warnings, not_covered=not_covered)
        )
