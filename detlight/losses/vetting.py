"""Catching a user's loss that would train without complaint, and not do what its config says."""

import ast
import inspect
import sys
import zlib
from copy import deepcopy

import torch

from detlight.coders import CODERS
from detlight.errors import UserError
from detlight.losses.base import BoxLoss, BoxMatch


def vet(loss: BoxLoss, device: torch.device) -> None:
    """Try a copy of each of the user's classes in `loss` on a few boxes, both close to their targets and far off."""
    for part in map(deepcopy, _users_parts(loss)):
        with device:
            name, match = type(part).__name__, _trial(part.to(device))
        values = _values(part, match)
        inputs = match.deltas, match.log_variances
        for_boxes, for_variances = (
            torch.autograd.grad(values.sum(), inputs, allow_unused=True) if values.requires_grad else (None, None)
        )
        if for_boxes is None and for_variances is None:
            raise UserError(f"{name} has no gradient, so it would teach nothing: compute it from `match` with torch")
        if for_variances is not None and not part.needs_variance:
            raise UserError(f"{name} uses match.log_variances, which stay zero unless it sets needs_variance = True")
        if isinstance(weight := getattr(part, "weight", None), int | float) and weight != 1 and not _hands_on(part):
            part.weight = weight + 1
            if values.any() and torch.equal(values, _values(part, match)):
                raise UserError(f"{name} ignores its weight of {weight}: multiply what it returns by self.weight")


def code_checksums(loss: BoxLoss) -> dict[str, int]:
    """For each of the user's classes: a checksum of its code, and of what that uses from the same file."""
    kinds = {kind for part in _users_parts(loss) for kind in type(part).__mro__ if _is_users(kind)}
    return {f"{kind.__module__}.{kind.__name__}": _checksum(kind) for kind in kinds}


def _users_parts(loss: BoxLoss) -> list[BoxLoss]:
    return [part for part in loss.modules() if isinstance(part, BoxLoss) and _is_users(type(part))]


def _is_users(kind: type) -> bool:
    return issubclass(kind, BoxLoss) and not kind.__module__.startswith("detlight.")


def _hands_on(loss: BoxLoss) -> bool:
    """Whether it gave its weight to a loss inside it."""
    return any(isinstance(inner, BoxLoss) and inner.weight == loss.weight for inner in loss.children())


def _trial(loss: BoxLoss) -> BoxMatch:
    coder = CODERS.get(loss.coder or "center", CODERS["center"])((10.0, 5.0))
    targets = torch.tensor([[10.0, 20, 50, 80]]).repeat(3, 1)
    references = targets + torch.tensor([[1.0, -2, 3, 1], [-6, 8, 4, 9], [25, 30, 40, 20]])
    deltas, log_variances = torch.full((3, 4), 0.1, requires_grad=True), torch.zeros(3, 4, requires_grad=True)
    boxes = coder.decode(deltas, references)
    return BoxMatch(deltas, coder.encode(targets, references), boxes, targets, log_variances, torch.zeros(3))


def _values(loss: BoxLoss, match: BoxMatch) -> torch.Tensor:
    with torch.random.fork_rng(devices=[]):
        return loss(match)


def _checksum(kind: type) -> int:
    """Comments, layout and the file's other losses do not count."""
    try:
        statements = ast.parse(inspect.getsource(sys.modules[kind.__module__])).body
    except (OSError, TypeError):  # typed into an interpreter
        return 0
    used: list[ast.stmt] = []
    wanted = {kind.__name__}
    while found := [each for each in statements if each not in used and _defined_by(each) & wanted]:
        used += found
        wanted |= {node.id for each in found for node in ast.walk(each) if isinstance(node, ast.Name)}
    return zlib.crc32("\n".join(map(ast.unparse, used)).encode())


def _defined_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        return {statement.name}
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
