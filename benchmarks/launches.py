"""What training asks of the host, beside torchvision: ops, waits for the device, compilations and CUDA graphs.

python -m benchmarks.launches [--only ops|compilations]

It needs no GPU. detlight runs on fake CUDA tensors. torchvision cannot, since it reads values, and runs on the CPU.
"""

import argparse
import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.coco_like import coco_like
from benchmarks.fake_gpu import backward, fake_gpu
from benchmarks.model import Case
from detlight.config.files import find_config, read_yaml
from detlight.data.batches import training_batches
from detlight.data.dataset import DetectionDataset
from detlight.data.extents import CoarsePadding
from detlight.data.images import resized_size
from detlight.data.settings import ImageSize
from detlight.models import Detector
from detlight.models.conversion import from_torchvision
from detlight.structures import ROW_MULTIPLE, SIZE_MULTIPLE, Batch, Extent, round_up
from detlight.training.compiled import measure_compiled

COCO_IMAGES = 118_000


class OpCount(TorchDispatchMode):
    """Counts `ops`, the `launches` among them that are not views, and `waits` for a GPU."""

    WAITING = re.compile(r"_local_scalar_dense|nonzero|masked_select|unique|torchvision\.nms|equal")

    def __init__(self, work: Callable[[], object]) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        with self:
            work()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.namespace != "prim":  # a fake tensor is asked for its device in this way
            indices = args[1] if op is torch.ops.aten.index.Tensor else ()
            masked = any(index is not None and index.dtype == torch.bool for index in indices)
            copies = op is torch.ops.aten._to_copy.default and not kwargs.get("non_blocking")
            waits = masked or self.WAITING.search(str(op)) or (copies and result.device != args[0].device)
            self.counts.update(ops=1, launches=int(not op.is_view), waits=int(bool(waits)))
        return result


def count_pass(model: torch.nn.Module, terms: Callable[[], dict[str, Tensor]], bf16: bool) -> Counter[str]:
    """Forward and backward, after a change of the weights. The optimiser, one fused op, is left out."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    with torch.no_grad():
        torch._foreach_mul_(trained, 1.0)

    def work() -> None:
        with torch.autocast(trained[0].device.type, torch.bfloat16, enabled=bf16):
            total = sum(terms().values())
        backward(total)

    return OpCount(work).counts


def count_ops(backbone: str, bf16: bool) -> tuple[Counter[str], Counter[str]]:
    """Ours and the peer's. Neither depends on the size of the images or on the number of RoIs, so both are small."""
    case = Case(backbone, 96, 128, 7, "cpu")
    peer, (images, targets) = case.peer(), case.inputs()
    detector, batch = from_torchvision(peer), Batch.from_lists(images, targets)
    earlier = batch.padded(Extent(192, 256, 0, 0))
    with fake_gpu():
        detector.to("cuda")
        *_, ours = (count_pass(detector, partial(detector.loss, each.to("cuda")), bf16) for each in (earlier, batch))
    peer.roi_heads.fg_bg_sampler.batch_size_per_image = 8
    return ours, count_pass(peer, partial(peer, [image / 255 for image in images], targets), bf16)


def coco_epoch(images_per_pass: int, count: int = COCO_IMAGES) -> tuple[list[Extent], CoarsePadding]:
    """The extent of each pass in an epoch of the COCO recipe, and the padding that CUDA graphs add."""
    recipe, annotations = read_yaml(find_config("configs/coco/faster_rcnn.yaml"))["data"], coco_like(count)
    size, objects = ImageSize(**recipe["size"]), np.diff(annotations.offsets)
    pairs = zip(annotations.sizes.tolist(), np.random.default_rng(0).choice(size.train_short_sides, count), strict=True)
    shapes = np.array([resized_size(*own, int(side), size.long_side) for own, side in pairs])
    passes = training_batches(annotations, recipe["batch_size"], 0, 0).reshape(-1, images_per_pass)
    columns = *round_up(shapes[passes].max(1), SIZE_MULTIPLE).T, round_up(objects[passes].max(1), ROW_MULTIPLE)
    extents = [Extent(*row, 0) for row in np.column_stack(columns).tolist()]
    return extents, CoarsePadding(DetectionDataset(annotations, size))


def count_compilations(detector: Detector, batches: Iterable[Batch]) -> int:
    """Each graph is traced, but no code is generated for it, and it is not run."""
    graphs = []

    def backend(graph: torch.fx.GraphModule, inputs: list[object]) -> Callable[..., list[Tensor]]:
        graphs.append(graph)
        results = [torch.zeros(()) for _ in graph.graph.output_node().args[0]]
        return lambda *_: results

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        for batch in batches:
            measure_compiled(detector, batch, batch.angles.new_zeros(()))
    return len(graphs)


def blank_batch(extent: Extent, images: int = 2) -> Batch:
    return Batch.from_lists([torch.zeros(3, 64, 64, dtype=torch.uint8)] * images).padded(extent)


def print_ops(backbones: Iterable[str]) -> None:
    print("| Pass | Ops | torchvision | Share | Not views | torchvision | Share | Waits | torchvision |")
    print("|---" + "|--:" * 8 + "|")
    for backbone in backbones:
        for precision in ("bf16", "float32"):
            ours, peer = count_ops(backbone, precision == "bf16")
            cells = [f"{ours[key]:,} | {peer[key]:,} | {ours[key] / peer[key]:.0%}" for key in ("ops", "launches")]
            print(f"| {backbone}, {precision}", *cells, ours["waits"], f"{peer['waits']} |", sep=" | ", flush=True)


def print_compilations() -> None:
    print("| Epoch of COCO's shapes | Shapes | Compilations | Shapes for CUDA graphs | Pixels that those add |")
    print("|---" + "|--:" * 4 + "|")
    for images in (2, 16):
        extents, padding = coco_epoch(images)
        coarse, distinct = [padding.extent(each) for each in extents], list(dict.fromkeys(extents))
        added = sum(each.height * each.width for each in coarse) / sum(each.height * each.width for each in extents) - 1
        detector = from_torchvision(Case("resnet50", 800, 1333, 1, "cpu").peer())
        with fake_gpu(), torch.autocast("cuda", torch.bfloat16):
            count = count_compilations(detector.to("cuda"), (blank_batch(each, images).to("cuda") for each in distinct))
        print(
            f"| {images} images per pass | {len(distinct)} | {count} | {len(set(coarse))} | {added:.0%} |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("ops", "compilations"))
    only = parser.parse_args().only
    if only != "compilations":
        print_ops(["resnet50"])
    if only is None:
        print()
    if only != "ops":
        print_compilations()


if __name__ == "__main__":
    main()
