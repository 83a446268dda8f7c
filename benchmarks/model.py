"""The whole detector beside torchvision's: the same ResNet-FPN, weights, inputs and precision, in one process.

python -m benchmarks.model [--device cuda] [--precision bf16] [--only resnet18]
"""

import argparse
import ctypes
import re
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import timm
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image
from torch import Tensor
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d
from torchvision.transforms.functional import pil_to_tensor

from benchmarks.timing import Comparison, compare, format_seconds, print_table, take_turns
from detlight.models import Postprocessor
from detlight.models.conversion import from_torchvision
from detlight.models.detector import Detector
from detlight.models.fast import accelerate
from detlight.ops import matmul
from detlight.structures import Batch

CLASSES = 80
SHAPES = (320, 427, 3), (576, 768, 7), (800, 1067, 100)  # height, width and objects
Work = Callable[[], object]


@dataclass(frozen=True)
class Case:
    backbone: str
    height: int
    width: int
    objects: int
    device: str
    images: int = 2
    pretrained: bool = False  # ImageNet weights, which need a network once, and a photo instead of noise
    bf16: bool = False
    peer_layout: torch.memory_format = torch.channels_last  # of its weights

    def __str__(self) -> str:
        return f"{self.backbone}, {self.images} x {self.width}x{self.height}"

    def peer(self) -> FasterRCNN:
        """The heads are random, but scaled so that about 2,000 boxes pass the score threshold."""
        torch.manual_seed(0)
        model = FasterRCNN(resnet_fpn_backbone(backbone_name=self.backbone, weights=None), CLASSES + 1, self.height)
        for norm in model.modules():
            if isinstance(norm, FrozenBatchNorm2d):
                norm.weight.fill_(0.8)  # or the activations would grow from block to block
        if self.pretrained:
            weights = timm.create_model(f"{self.backbone}.tv_in1k", pretrained=True, num_classes=0).state_dict()
            model.backbone.body.load_state_dict(weights)
        model.roi_heads.box_predictor.cls_score.bias.data[1:3] = 2.5
        return model.to(self.device)

    def timed_peer(self) -> FasterRCNN:
        return self.peer().to(memory_format=self.peer_layout)

    def inputs(self) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
        frame = torch.tensor([self.width, self.height])
        sizes = frame * (0.03 + 0.4 * torch.rand(self.images, self.objects, 1) ** 2)
        corners = (frame - sizes) * torch.rand_like(sizes)
        labels = torch.randint(1, CLASSES + 1, (self.objects,))
        images = torch.randint(256, (self.images, 3, self.height, self.width), dtype=torch.uint8)
        if self.pretrained:
            images[:] = pil_to_tensor(Image.open(get_sample_data("grace_hopper.jpg")).resize((self.width, self.height)))
        return list(images), [{"boxes": boxes, "labels": labels} for boxes in torch.cat([corners, corners + sizes], -1)]

    def precision(self) -> torch.autocast:
        return torch.autocast(self.device, torch.bfloat16, enabled=self.bf16)

    def steps(self, compiled: bool = False) -> tuple[Work, Work]:
        """Ours and the peer's, each from uint8 images on the host to updated weights."""
        peer = self.timed_peer()
        detector, (images, targets) = from_torchvision(peer), self.inputs()
        loss = torch.compile(detector.loss, fullgraph=True, mode="reduce-overhead") if compiled else detector.loss

        def peer_terms() -> dict[str, Tensor]:
            on_device = [{key: value.to(self.device) for key, value in target.items()} for target in targets]
            return peer([image.to(self.device) / 255 for image in images], on_device)

        def stepper(model: torch.nn.Module, terms: Callable[[], dict[str, Tensor]]) -> Work:
            optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1e-7, 0.9, fused=True)

            def step() -> None:
                with self.precision():
                    total = sum(terms().values())
                total.backward()
                optimizer.step()
                optimizer.zero_grad()

            return step

        ours = stepper(detector, lambda: loss(Batch.from_lists(images, targets).to(self.device, non_blocking=True)))
        return ours, stepper(peer, peer_terms)

    def predictions(self) -> tuple[Work, Work]:
        peer = self.timed_peer().eval().requires_grad_(False)
        detector, (images, _) = from_torchvision(peer), self.inputs()
        return (
            self.precision()(lambda: detector.predict(Batch.from_lists(images).to(self.device)).to("cpu").to_lists()),
            self.precision()(lambda: [out["boxes"].cpu() for out in peer([x.to(self.device) / 255 for x in images])]),
        )


def with_library_product(work: Work) -> Work:
    """As on an Intel processor, where our own matrix product is not used."""
    return patch.object(matmul, "OWN_KERNEL", False)(work)


def comparisons(
    name: str, case: Case, make: Callable[[Case], tuple[Work, Work]], rounds: int, wait: Work
) -> tuple[list[Comparison], tuple[Work, Work]]:
    """Beside the peer in its faster layout, and both sides' work. A second row goes without our own matrix product."""
    (ours, peer), (_, channels_first) = make(case), make(replace(case, peer_layout=torch.contiguous_format))
    rows, peers = {name: ours}, [peer, channels_first]
    if matmul.OWN_KERNEL and case.device == "cpu":
        rows["The same without our matrix product"] = with_library_product(ours)
    times = take_turns([*rows.values(), *peers], rounds, wait)
    peer, peer_times = min(zip(peers, times[len(rows) :], strict=True), key=lambda pair: statistics.median(pair[1]))
    return [Comparison(*row, peer_times) for row in zip(rows, times, strict=False)], (ours, peer)


def peak_megabytes(work: Work, device: str) -> float:
    """How far memory rises during `work`. On the CPU that is the resident size, which needs Linux."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 1e6

    def peak() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    work()
    return (peak() - before) * 1024 / 1e6


def refinement_cost(case: Case, wait: Work) -> str:
    """What soft-NMS and voting add, timed alone since it is smaller than the noise of a whole prediction."""
    source = from_torchvision(case.peer())
    config = source.config | {"head": source.config["head"] | {"box_loss": "KLLoss"}}
    detector = accelerate(Detector(source.classes, **config)).to(case.device).eval()
    detector.load_state_dict(source.state_dict(), strict=False)
    batch = Batch.from_lists(case.inputs()[0]).to(case.device)
    features = detector.features(batch)
    candidates = detector.head.candidates(features, detector.proposals(features, batch, for_training=False), batch)

    def select(**settings: object) -> Work:
        return partial(Postprocessor(**settings), candidates, batch)

    parts = compare("", select(nms="gaussian", voting=True), select(), wait=wait)
    whole = statistics.median(compare("", lambda: detector.predict(batch), select(), rounds=3, wait=wait).ours)
    added = statistics.median(parts.ours) - statistics.median(parts.peer)
    eligible = int((candidates.scores > detector.postprocess.score_threshold).sum())
    return f"{case}: soft-NMS and voting on {eligible:,} boxes add {format_seconds(added)}, {added / whole:.2%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", choices=("resnet18", "resnet50"))
    parser.add_argument("--precision", choices=("float32", "bf16"), help="default: bf16 on a GPU, else float32")
    arguments = parser.parse_args()
    device, on_gpu = arguments.device, arguments.device == "cuda"
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    backbones = [arguments.only] if arguments.only else ["resnet18", "resnet50"]
    # The CPU's kernels skip zeros, so there the values must be realistic. A GPU node may have no network.
    settings = {"pretrained": not on_gpu, "bf16": arguments.precision == "bf16" if arguments.precision else on_gpu}
    cases = [Case(name, *shape, device, **settings) for name in backbones for shape in SHAPES]
    notes = ["| Step | Peak MB | torchvision |\n|---|--:|--:|"]

    def rows() -> Iterator[Comparison]:
        rounds = 20 if on_gpu else 3
        for case in cases + [replace(cases[-1], images=8)] * on_gpu:
            name = f"{case}, {case.objects} objects each"
            timed, steps = comparisons(f"Training step, {name}", case, Case.steps, rounds, wait)
            yield from timed
            notes.append(f"| {name} | " + " | ".join(f"{peak_megabytes(step, device):,.0f}" for step in steps) + " |")
            if on_gpu and case.height == 800:
                torch.compiler.reset()
                yield compare(f"Step with CUDA graphs, {name}", *case.steps(compiled=True), rounds=rounds, wait=wait)
        for case in (replace(case, images=1) for case in cases):
            yield from comparisons(f"Inference, {case}", case, Case.predictions, max(5, rounds), wait)[0]

    print_table(rows())
    print("", *notes, "", *(refinement_cost(replace(case, images=1), wait) for case in cases[:3]), sep="\n")


if __name__ == "__main__":
    main()
