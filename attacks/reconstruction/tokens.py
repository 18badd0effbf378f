"""Sequences of tokens, such as a transformer reads.

A token has no derivative. But an embedding's gradient shows which tokens a batch holds (Melis et
al., 2019), so each place is relaxed to a softmax over those, and the search finds their order.
"""

from typing import Any

import torch
from torch import Tensor, nn

from secure_dbfed.attacks.reconstruction.observation import by_parameter
from secure_dbfed.attacks.reconstruction.search import Guess, Search, descend
from secure_dbfed.attacks.reconstruction.spaces import Tokens

_RATE = 0.3
_UNMASKED = 0.5  # the share of the search in which no place is taken for padding


def token_space(network: nn.Module, rows: Tensor) -> Tokens | None:
    """If an embedding looks up these very rows."""
    layers = {one: name for name, one in network.named_modules() if isinstance(one, nn.Embedding)}
    if not layers or not torch.equal(rows, rows.round()):
        return None
    found = []

    def note(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if torch.equal(inputs[0].cpu().to(rows.dtype), rows.cpu()):
            found.append(layers[layer])  # type: ignore[index]

    hooks = [layer.register_forward_pre_hook(note) for layer in layers]
    try:
        with torch.no_grad():
            network.eval()(rows.to(next(network.parameters()).device))
    finally:
        for hook in hooks:
            hook.remove()
    return Tokens(tuple(rows.shape[1:]), found[0]) if found else None


def recover_tokens(search: Search, space: Tokens, iterations: int) -> Guess:
    layer = search.replica.network.get_submodule(space.embedding)
    assert isinstance(layer, nn.Embedding)
    tokens = _likely_tokens(search, space, layer).to(search.device)
    is_padding = (tokens == (-1 if layer.padding_idx is None else layer.padding_idx))[:, None]
    logits = (0.1 * search.noise(*space.shape, len(tokens))).requires_grad_()
    cell_logits = search.cell_logits()

    def blend(*_: Any) -> Tensor:
        vectors = layer.weight[tokens]
        return logits.softmax(-1) @ torch.where(is_padding, vectors.detach(), vectors)

    def loss(done: float) -> Tensor:
        # The network takes any mask from these tokens, and a masked place could never change again.
        unmasked = logits - 1e4 * is_padding.T * (done < _UNMASKED)
        return search.mismatch(tokens[unmasked.argmax(-1)].float(), cell_logits.softmax(1))

    with layer.register_forward_hook(blend):
        descend(loss, [logits, cell_logits], rate=_RATE, iterations=iterations, hurry=True)
    return tokens[logits.argmax(-1)].float(), cell_logits.argmax(1)


def _likely_tokens(search: Search, space: Tokens, layer: nn.Embedding) -> Tensor:
    """Noise moves them all, and then those that moved most have to do."""
    name = f"{space.embedding}.weight"
    if name not in search.seen.trained:
        return torch.arange(layer.num_embeddings)
    gradient = by_parameter(search.seen, search.evidence.gradient)[name]
    moved = ~by_parameter(search.seen, search.evidence.untouched)[name].all(1)
    most = min(int(moved.sum()), search.rows * torch.Size(space.shape).numel())
    padding = torch.tensor([layer.padding_idx] if layer.padding_idx is not None else []).long()
    tokens: Tensor = torch.cat(
        [(gradient.norm(dim=1) * moved).topk(most).indices, padding]
    ).unique()
    return tokens
