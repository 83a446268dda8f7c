import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from detlight.errors import UserError
from detlight.models.compression import compress_head
from detlight.structures import Batch, RoIs
from tests.models.tiny import gradients, random_batch, random_lists, tiny_detector

SINGLE_MAP = {"strides": (16,), "fpn_channels": None}
PRECISE = {"class_path": "RotationUncertaintyLoss", "loss": {"class_path": "SumLoss", "losses": ["KLLoss", "GIoULoss"]}}
FAMILY = {
    "faster": {},
    "precise": {"head": {"box_loss": PRECISE}, "voting": True},
    "cascade": {
        "backbone": {"neck": "PathAggregationNeck"},
        "rpn": {"assigner": "ATSSAssigner", "box_loss": "LogIoULoss"},
        "head": {
            "class_path": "CascadeHead",
            "later_ious": [0.6],
            "box_loss": "KLLoss",
            "class_loss": "FocalLoss",
            "sampler": "IoUBalancedSampler",
        },
        "voting": True,
    },
    "vit": {
        "backbone": {"name": "vit_small_patch14_dinov2", "options": {"embed_dim": 16, "depth": 1, "num_heads": 1}},
        "head": {"class_path": "IoUBranchHead", "tower": {"class_path": "DoubleTower", "depth": 1}},
    },
    "agnostic": {"head": {"class_agnostic": True, "tower": "GroupNormTower", "assigner": "ATSSAssigner"}},
    "fast": {"backbone": SINGLE_MAP, "rpn": None, "head": {"features": "pool"}, "nms": "linear"},
    "rcnn": {"backbone": SINGLE_MAP, "rpn": None, "head": {"features": "warp", "size": 2, "regressor": "ridge"}},
}


@pytest.mark.parametrize("kind", FAMILY)
def test_a_step_and_a_prediction_run_on_fake_tensors(kind):
    detector, batch = tiny_detector(**FAMILY[kind]), random_batch(proposals=20)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fakes = [mode.from_tensor(parameter) for parameter in detector.parameters()]
        for (name, _), fake in zip(list(detector.named_parameters()), fakes, strict=True):
            owner, _, leaf = name.rpartition(".")
            detector.get_submodule(owner)._parameters[leaf] = fake
        batch = batch.map(mode.from_tensor)
        sum(detector.loss(batch).values()).backward()
        torch.optim.SGD(fakes, lr=0.1, momentum=0.9).step()
        assert detector.predict(batch).boxes.shape[::2] == (2, 4)
    assert all(fake.grad.shape == fake.shape for fake in fakes if fake.requires_grad)


@pytest.mark.parametrize("kind", FAMILY)
def test_every_parameter_gets_a_finite_gradient_even_without_objects_or_in_half_precision(kind):
    detector = tiny_detector(**FAMILY[kind])
    for counts, half_precision in (((0, 0), False), ((3, 0), True)):
        with torch.autocast("cpu", torch.bfloat16, enabled=half_precision):
            terms = detector.loss(random_batch(counts=counts, proposals=20))
        assert all(term.isfinite() and term.dtype == torch.float32 for term in terms.values())
        assert all(gradient.isfinite().all() for gradient in gradients(detector, sum(terms.values())))


@pytest.mark.parametrize("kind", ["faster", "cascade"])
def test_stored_features_and_proposals_give_the_same_losses_and_detections(kind):
    detector, batch = tiny_detector(**FAMILY[kind]), random_batch()
    terms, detections, features = detector.loss(batch), detector.predict(batch), detector.features(batch)
    for_training, for_testing = (detector.proposals(features, batch, each) for each in (True, False))
    batch.images = None
    stored = detector.measure(batch, features=features, proposals=for_training).terms
    assert stored == {name: term for name, term in terms.items() if name.startswith("head")} != {}
    torch.testing.assert_close(vars(detector.predict(batch, features, for_testing)), vars(detections), rtol=0, atol=0)


@pytest.mark.parametrize(
    "changes",
    [
        FAMILY["cascade"] | {"backbone": {"fpn_channels": 32, "strides": (2, 4), "neck": "PathAggregationNeck"}},
        FAMILY["vit"] | {"rpn": {"box_loss": PRECISE}},
    ],
    ids=["cascade", "vit"],
)
def test_the_loss_compiles_as_one_graph_with_the_same_gradients(changes):
    detector, batch = tiny_detector(**changes), random_batch()
    torch.compiler.reset()
    results = []
    for loss in (detector.loss, torch.compile(detector.loss, fullgraph=True, backend="aot_eager")):
        terms = loss(batch)
        results.append([terms, gradients(detector, sum(terms.values()))])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("kind", ["faster", "cascade", "agnostic"])
def test_an_image_s_loss_depends_on_neither_its_batch_mates_nor_the_padding(kind):
    detector = tiny_detector(**FAMILY[kind])
    images, targets = random_lists(sizes=((64, 96), (64, 96)), counts=(3, 40))
    together = detector.loss(Batch.from_lists(images, targets))
    alone = [detector.loss(Batch.from_lists([image], [target])) for image, target in zip(images, targets, strict=True)]
    torch.testing.assert_close(together, {name: (alone[0][name] + alone[1][name]) / 2 for name in together})


def test_uint8_images_give_the_same_detections_as_floats():
    detector = tiny_detector().eval()
    images = [(image * 255).byte() for image in random_lists()[0]]
    results = [vars(detector.predict(Batch.from_lists(each))) for each in (images, [image / 255 for image in images])]
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)


def test_ignored_objects_are_neither_positives_nor_negatives():
    detector = tiny_detector()
    crowd = torch.tensor([0.0, 0, 48, 64])
    target = {"boxes": torch.stack([crowd, torch.tensor([60.0, 8, 90, 40])]), "labels": torch.tensor([1, 2])}
    batch = Batch.from_lists([torch.rand(3, 64, 96)], [target | {"iscrowd": torch.tensor([1, 0])}])
    anchors = torch.tensor([[0.0, 0, 48, 64], [8, 8, 24, 24], [60, 8, 90, 40], [60, 48, 76, 64]])
    _, _, positive, negative = detector.rpn.assign(anchors, [4], batch)
    assert (positive.tolist(), negative.tolist()) == ([[False, False, True, False]], [[False, False, False, True]])
    rois, labels, *_ = detector.head.sample(RoIs(anchors[None], torch.ones(1, 4, dtype=torch.bool)), batch)
    assert labels[rois.valid].tolist() == [2, 2, 0]
    assert rois.boxes[rois.valid][:, 0].min() == 60


def test_cross_boundary_anchors_are_left_out_before_matching():
    rpn = tiny_detector(rpn={"ignore_cross_boundary": True}).rpn
    batch = Batch.from_lists(
        [torch.rand(3, 64, 64)], [{"boxes": torch.tensor([[0.0, 0, 30, 30]]), "labels": torch.ones(1)}]
    )
    anchors = torch.tensor([[-1.0, -1, 30, 30], [8, 8, 40, 40], [40, 40, 70, 70], [40, 40, 64, 64]])
    _, _, positive, negative = rpn.assign(anchors, [4], batch)
    assert (positive.tolist(), negative.tolist()) == ([[False, True, False, False]], [[False, False, False, True]])


def test_an_image_with_3000_boxes_trains():
    detector = tiny_detector()
    total = sum(detector.loss(random_batch(counts=(3000, 1))).values())
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(total, list(detector.parameters())))


def test_full_rank_svd_changes_no_detection_and_low_rank_does():
    batch, results = random_batch(), []
    for ranks in (None, [32, 32], [2, 2]):
        detector = tiny_detector(head={"hidden": (32, 32)}).eval()
        detector.head.classifier.weight.data *= 100
        if ranks:
            compress_head(detector.head, ranks)
        results.append(detector.predict(batch))
    assert results[0].valid.any()
    torch.testing.assert_close(vars(results[1]), vars(results[0]), atol=1e-4, rtol=0)
    assert not torch.allclose(results[2].scores, results[0].scores, atol=1e-4)


def test_a_warped_crop_has_its_context_and_the_mean_colour_outside_the_image():
    detector = tiny_detector(backbone=SINGLE_MAP, rpn=None, head={"features": "warp", "size": 2, "context": 0.25})
    detector.backbone.forward = lambda crops: [crops]
    image = torch.rand(1, 3, 64, 64)
    rois = RoIs(torch.tensor([[[16.0, 24, 32, 40], [0, 0, 16, 16]]]), torch.ones(1, 2, dtype=torch.bool))
    inner, corner = detector.head.pooler([image], rois)
    torch.testing.assert_close(inner, image[0, :, 16:48, 8:40])
    torch.testing.assert_close(corner[:, 8:, 8:], image[0, :, :24, :24])
    assert not corner[:, :7].any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"voting": True}, "KLLoss"),
        ({"rpn": None, "head": None}, "both be null"),
        ({"head": {"features": "warp"}}, "warp needs"),
        ({"head": {"samples": 0}}, "model.head.samples"),
        ({"rpn": {"anchor_sizes": ((32,),)}}, "anchor_sizes"),
        ({"backbone": {"name": "resnett18"}}, "Did you mean 'resnet18'"),
        ({"backbone": {"name": "hf-hub:someone/resnet18"}}, "timm has no model"),
        ({"backbone": {"name": "test_vit", "options": {"dynamic_img_size": False}}}, "images of any size"),
        ({"backbone": {"name": "test_vit", "neck": "FeaturePyramid"}}, "cannot give the strides"),
        ({"backbone": SINGLE_MAP | {"neck": "PathAggregationNeck"}}, "no neck"),
        ({"head": {"class_path": "CascadeHead", "classifier": "svm"}}, "CascadeHead needs"),
        ({"head": {"tower": {"hidden": [8]}}}, "detlight supplies it"),
        ({"backbone": {"strides": (8, 24)}}, "has maps at strides"),
        ({"backbone": {"pretrained": "missing.pth"}}, "missing.pth does not exist"),
    ],
)
def test_impossible_settings_are_named(changes, message):
    with pytest.raises(UserError, match=message):
        tiny_detector(**changes)


@pytest.mark.parametrize("part", ["rpn", "head"])
def test_each_image_s_angle_reaches_its_own_rows_of_the_loss(part):
    detector, batch, seen = tiny_detector(), random_batch(), []
    batch.angles = torch.tensor([12.0, -30.0])
    getattr(detector, part).regressor.loss.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    detector.loss(batch)
    [match] = seen
    for boxes, objects, angle in zip(batch.boxes, batch.objects, batch.angles, strict=True):
        own = (match.target_boxes[:, None] == boxes[objects]).all(-1).any(-1)
        assert match.angles[own].unique().tolist() == [angle]
