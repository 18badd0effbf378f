"""From a network's outputs to each row's loss, and to class scores."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from secure_dbfed.models.spec import ModelSpec, SliceRule

GROUP_LOSS_WEIGHT = 0.5
_OWN_PART = 0.5


@dataclass(frozen=True)
class Objective:
    """Cross-entropy. With several slices it is DBFed's: output y + d·N is class y in group d."""

    classes: int
    slices: int = 1
    rule: SliceRule = "mean-probability"
    active: tuple[int, ...] | None = None  # the slices that prediction combines; None for all
    group_outputs: int = 0  # a head after the slices that estimates the group, for a fairness rule
    # Last outputs that every slice adds to its own. All rows then train most of each slice, which
    # small groups and noise would otherwise leave half learnt.
    common_head: bool = False
    loss: Callable[[Tensor, Tensor], Tensor] | None = None  # a method's own, on one-hot labels
    offsets: Tensor | None = None  # [group, class], added to the logits in training only
    weights: tuple[float, ...] = ()  # of the slices in a prediction, unless they count alike
    terms: Tensor | None = None  # the weights of the task's loss, and of any outputs after it

    @property
    def task_outputs(self) -> int:
        return self.classes * self.slices

    @property
    def outputs(self) -> int:
        return self.task_outputs + self.group_outputs + self.classes * self.common_head

    @property
    def own_weight(self) -> float:
        """Of a slice's own outputs in its logits."""
        return _OWN_PART if self.common_head else 1.0

    def sliced(self, logits: Tensor) -> Tensor:
        """Each slice's logits, as [rows, slices, classes]."""
        own: Tensor = logits[:, : self.task_outputs].unflatten(1, (self.slices, self.classes))
        return logits[:, None, -self.classes :] + _OWN_PART * own if self.common_head else own

    def group_logits(self, logits: Tensor) -> Tensor:
        return logits[:, self.task_outputs : self.task_outputs + self.group_outputs]

    def losses(self, logits: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
        """One loss for each row, from the softmax within the row's own slice.

        A row without a group, which has -1, trains the common head alone. Where the slices have
        none in common, its loss is the mean of theirs.
        """
        known, groups = groups >= 0, groups.clamp(min=0)
        losses = self._task_losses(self._own_logits(logits, groups, known)[0], labels)
        if self._has_separate_slices:
            # Zeros for the other rows, whose gradient must not depend on another group's slice.
            every = self.sliced(logits).where(~known[:, None, None], 0.0).flatten(0, 1)
            each = self._task_losses(every, labels[:, None].expand(-1, self.slices).flatten())
            losses = losses.where(known, each.reshape(-1, self.slices).mean(1))
        if self.terms is not None:
            losses = self.terms[0] * losses + logits[:, self.outputs :] @ self.terms[1:]
        if not self.group_outputs:
            return losses
        of_head = functional.cross_entropy(self.group_logits(logits), groups, reduction="none")
        return losses + GROUP_LOSS_WEIGHT * of_head * known

    @property
    def has_known_gradients(self) -> bool:
        """A subclass may have another loss."""
        return type(self) is Objective and self.loss is None and self.terms is None

    def gradients(self, logits: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
        """Of each row's loss by its logits, where they are known. Autograd takes far longer."""
        if logits.shape[1] == self.classes and self.offsets is None:  # groups play no part
            return _errors(logits, labels)
        known, groups = groups >= 0, groups.clamp(min=0)
        task, own = self._own_logits(logits, groups, known)
        errors = _errors(task, labels)
        if logits.shape[1] == self.classes:
            return errors
        found = torch.zeros_like(logits)
        if own is None:
            found[:, : self.classes] = errors * self.own_weight
        else:
            found.scatter_(1, own, errors * self.own_weight * known[:, None])
        if self.common_head:
            found[:, -self.classes :] = errors
        if self._has_separate_slices:
            every = self.sliced(logits).flatten(0, 1)
            each = _errors(every, labels[:, None].expand(-1, self.slices).flatten())
            each = each.reshape(-1, self.task_outputs).where(~known[:, None], 0.0)
            found[:, : self.task_outputs].add_(each, alpha=1 / self.slices)
        if self.group_outputs:
            of_head = _errors(self.group_logits(logits), groups) * known[:, None]
            self.group_logits(found).add_(of_head, alpha=GROUP_LOSS_WEIGHT)
        return found

    @property
    def _has_separate_slices(self) -> bool:
        return self.slices > 1 and not self.common_head

    def _task_losses(self, task: Tensor, labels: Tensor) -> Tensor:
        if self.loss is None:
            return functional.cross_entropy(task, labels, reduction="none")
        return self.loss(task, functional.one_hot(labels, self.classes).to(task)).reshape(len(task))

    def _own_logits(
        self, logits: Tensor, groups: Tensor, known: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Those that a row is trained on, and their places if there are several slices."""
        task = logits[:, : self.task_outputs] if logits.shape[1] > self.task_outputs else logits
        own = None
        if self.slices > 1:
            own = groups[:, None] * self.classes + torch.arange(self.classes, device=logits.device)
            task = task.gather(1, own) * known[:, None]
        if self.common_head:
            task = logits[:, -self.classes :].add(task, alpha=_OWN_PART)
        if self.offsets is not None:
            task = task + self.offsets.index_select(0, groups) * known[:, None]
        return task, own

    def own_scores(self, logits: Tensor, groups: Tensor) -> Tensor:
        """Class probabilities as in training, for rows that have a group."""
        return self._own_logits(logits, groups.clamp(min=0), groups >= 0)[0].softmax(-1)

    def group_scores(self, logits: Tensor) -> Tensor:
        return self.group_logits(logits).softmax(-1)

    def scores(self, logits: Tensor) -> Tensor:
        """Class probabilities [B, N]. They cannot depend on the group, which is not passed."""
        sliced = self.sliced(logits)
        if self.weights:
            weights = sliced.new_tensor(self.weights)[:, None] / sum(self.weights)
            if self.rule == "summed-logits":
                return (sliced * weights).sum(1).softmax(-1)
            return (sliced.softmax(-1) * weights).sum(1)
        if self.active is not None:
            sliced = sliced[:, list(self.active)]
        if self.rule == "summed-logits":
            return sliced.mean(1).softmax(-1)  # the sum's ranking, on one slice's scale
        return sliced.softmax(-1).mean(1)


def objective_of(spec: ModelSpec) -> Objective:
    return Objective(
        len(spec.classes),
        spec.slices,
        spec.slice_rule,
        spec.active_slices,
        spec.group_outputs,
        spec.common_head,
        weights=spec.slice_weights,
    )


def _errors(logits: Tensor, labels: Tensor) -> Tensor:
    """The gradient of cross-entropy."""
    places = labels.unsqueeze(1)
    # On a CPU, torch's softmax is slow along an axis that is shorter than a vector register.
    scores = logits.t().softmax(0).t() if logits.shape[1] < 8 else logits.softmax(1)
    return scores.scatter_add_(1, places, logits.new_full(places.shape, -1.0))
