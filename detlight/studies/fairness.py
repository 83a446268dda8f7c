"""What would decide a comparison in place of the change that is being tested."""

from collections.abc import Mapping
from itertools import pairwise

from detlight.data.settings import ImageSize
from detlight.errors import UserError
from detlight.models.checkpoints import Description, describe
from detlight.models.transfer import shortened, transfer_weights
from detlight.training.fits import Fit


def count_leaks(fits: Mapping[str, Fit]) -> int:
    """How many validation images training has seen, which must be the same for all variants."""
    (baseline, expected), *others = ((name, fit.seen_images) for name, fit in fits.items())
    for name, count in others:
        if count != expected:
            raise UserError(
                f"variant {name!r} trains on {count:,} of the validation images and {baseline!r} on {expected:,}, "
                "so they cannot be compared. Give a data.val that neither has seen."
            )
    return expected


def check_head_starts(trunk: Description, fits: Mapping[str, Fit]) -> list[str]:
    """Refuse variants that take different layers from the trunk. Returns a note on each that adds layers of its own."""
    modules = {name: fit.build_blank_module() for name, fit in fits.items()}
    fresh = tuple(f"{part}." for module in modules.values() for part in module.fresh_parts(module.detector))
    layers = [name.rpartition(".")[0] for name in trunk["weights"]]
    taken, notes = {}, []
    for name, module in modules.items():
        weights, untrained, _ = transfer_weights(trunk, describe(module.detector, ImageSize()))
        keys = weights.keys() & trunk["weights"].keys()
        if added := [layer for layer in untrained if not f"{layer}.".startswith(fresh)]:
            notes.append(
                f"{name} has layers that the trunk lacks ({', '.join(added)}). They have only the fine-tuning in which "
                "to learn, which counts against it."
            )
        taken[name] = {key.rpartition(".")[0] for key in keys if not key.startswith(fresh)}
    for (baseline, expected), (name, own) in pairwise(taken.items()):
        if unshared := shortened(sorted(own ^ expected), layers):
            raise UserError(
                f"only one of {baseline!r} and {name!r} can start from the trunk's {', '.join(unshared)}, which would "
                f"favour it. Add `model.fresh: [{', '.join(unshared)}]` to `common`, so that all variants train that "
                "from the start, or leave out `trunk`."
            )
    return notes
