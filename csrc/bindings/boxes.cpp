// Ops on boxes alone: NMS, soft-NMS, variance voting and matching.
#include "bindings/support.h"
#include "matching.h"
#include "nms.h"
#include "soft_nms.h"
#include "voting.h"

namespace detlight {
namespace {

constexpr int64_t kFewestToSortByGroup = 4 * kStrip;  // fewer are not worth three more sorts

Tensor take(const Tensor& values, const Tensor& indices) {
  using torch::stable::detail::from, torch::stable::detail::to;
  StableIValue stack[] = {from(values), from(int64_t(0)), from(indices)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::index_select", "", stack, TORCH_ABI_VERSION));
  return to<Tensor>(stack[0]);
}

// `indices`, stably sorted so that their `keys` fall.
Tensor ordered_by(const Tensor& keys, const Tensor& indices) {
  return take(indices, sorted(take(keys, indices), true).order);
}

// Fills `keep`, which is [S, top_k] or [top_k], and `counts`, which is [S] on the same device.
void suppress(Tensor boxes, Tensor scores, std::optional<Tensor> groups, double iou_threshold,
              std::optional<double> score_threshold, const Tensor& keep, int64_t* counts, bool by_group = false) {
  boxes = dense(boxes), scores = dense(scores);
  if (groups) groups = dense(*groups);
  const int64_t segments = keep.dim() == 2 ? keep.size(0) : 1, size = scores.size(-1);
  std::optional<Tensor> order, workspace;
  if (kCuda) {
    order = sorted(scores, true).order;
    if (by_group) order = dense(ordered_by(*groups, *order));
    workspace = allocate(boxes, {segments, kNmsWorkspaceWords}, ScalarType::Int);
  }
  with_float_type(boxes, [&](auto zero) {
    using T = decltype(zero);
    run(NmsTask<T>{segments, size, keep.size(-1), input<Box<T>>(boxes), input<T>(scores), input<int64_t>(groups),
                   groups && groups->dim() == 2 ? size : 0, round_down<T>(iou_threshold), score_threshold.has_value(),
                   T(score_threshold.value_or(0)), output<int64_t>(keep), counts, input<int64_t>(order), by_group,
                   workspace ? output<uint32_t>(*workspace) : nullptr});
  });
}

Tensor padded_nms(Tensor boxes, Tensor scores, std::optional<Tensor> groups, int64_t top_k, double iou_threshold,
                  double score_threshold) {
  const OnDeviceOf guard(boxes);
  const Tensor keep = allocate(boxes, {boxes.size(0), top_k}, ScalarType::Long);
  const Tensor counts = allocate(boxes, {boxes.size(0)}, ScalarType::Long);
  suppress(boxes, scores, groups, iou_threshold, score_threshold, keep, output<int64_t>(counts));
  return keep;
}

// The length of the result depends on the data, so this waits for the GPU.
Tensor nms(Tensor boxes, Tensor scores, std::optional<Tensor> groups, double iou_threshold) {
  const OnDeviceOf guard(boxes);
  Tensor keep = allocate(boxes, {boxes.size(0)}, ScalarType::Long);
  // On a GPU, a box would otherwise meet the kept boxes of all groups.
  const bool by_group = kCuda && groups && boxes.size(0) >= kFewestToSortByGroup;
  int64_t count = 0;
  if (kCuda) {
    const Tensor counts = allocate(boxes, {1}, ScalarType::Long);
    suppress(boxes, scores, groups, iou_threshold, std::nullopt, keep, output<int64_t>(counts), by_group);
    count = *input<int64_t>(torch::stable::to(counts, torch::stable::Device(torch::headeronly::DeviceType::CPU)));
  } else {
    suppress(boxes, scores, groups, iou_threshold, std::nullopt, keep, &count);
  }
  if (count < keep.size(0)) keep = torch::stable::narrow(keep, 0, 0, count);
  return by_group ? ordered_by(scores, sorted(keep, false).values) : keep;
}

std::tuple<Tensor, Tensor> soft_nms(Tensor boxes, Tensor scores, int64_t top_k, int64_t method, double sigma,
                                    double iou_threshold, double score_threshold) {
  const OnDeviceOf guard(boxes);
  boxes = dense(boxes), scores = dense(scores);
  const int64_t segments = boxes.size(0), size = boxes.size(1);
  const Tensor keep = allocate(boxes, {segments, top_k}, ScalarType::Long);
  const Tensor kept_scores = allocate(boxes, {segments, top_k}, boxes.scalar_type());
  const Tensor workspace = allocate(boxes, {segments, kCuda ? size : 0}, boxes.scalar_type());
  with_float_type(boxes, [&](auto zero) {
    using T = decltype(zero);
    run(SoftNmsTask<T>{segments, size, top_k, input<Box<T>>(boxes), input<T>(scores), Decay(method), T(sigma),
                       round_down<T>(iou_threshold), T(score_threshold), output<int64_t>(keep), output<T>(kept_scores),
                       output<T>(workspace)});
  });
  return {keep, kept_scores};
}

Tensor variance_voting(Tensor boxes, Tensor variances, Tensor valid, Tensor keep, double sigma_t) {
  const OnDeviceOf guard(boxes);
  boxes = dense(boxes), variances = dense(variances), valid = dense(valid), keep = dense(keep);
  const Tensor voted = allocate(boxes, {keep.size(0), keep.size(1), 4}, boxes.scalar_type());
  with_float_type(boxes, [&](auto zero) {
    using T = decltype(zero);
    run(VotingTask<T>{boxes.size(0), boxes.size(1), keep.size(1), input<Box<T>>(boxes), input<Box<T>>(variances),
                      input<bool>(valid), input<int64_t>(keep), T(sigma_t), output<Box<T>>(voted)});
  });
  return voted;
}

std::tuple<Tensor, Tensor, Tensor, Tensor> match_boxes(Tensor boxes, Tensor targets, Tensor positive, Tensor ignored) {
  const OnDeviceOf guard(boxes);
  boxes = dense(boxes), targets = dense(targets), positive = dense(positive), ignored = dense(ignored);
  const int64_t images = targets.size(0), size = boxes.size(-2), target_count = targets.size(1);
  const auto per_box = [&](ScalarType type) { return allocate(boxes, {images, size}, type); };
  const Tensor iou = per_box(boxes.scalar_type()), index = per_box(ScalarType::Long);
  const Tensor is_best = per_box(ScalarType::Bool), cover = per_box(boxes.scalar_type());
  const Tensor target_best = torch::stable::new_zeros(boxes, {images, target_count});
  with_float_type(boxes, [&](auto zero) {
    using T = decltype(zero);
    run(MatchTask<T>{images, size, target_count, input<Box<T>>(boxes), boxes.dim() == 3 ? size : 0,
                     input<Box<T>>(targets), input<bool>(positive), input<bool>(ignored), output<T>(iou),
                     output<int64_t>(index), output<bool>(is_best), output<T>(cover), output<T>(target_best)});
  });
  return {iou, index, is_best, cover};
}

}  // namespace

DETLIGHT_REGISTER(library) {
  library.impl("nms", TORCH_BOX(&nms));
  library.impl("padded_nms", TORCH_BOX(&padded_nms));
  library.impl("soft_nms", TORCH_BOX(&soft_nms));
  library.impl("variance_voting", TORCH_BOX(&variance_voting));
  library.impl("match_boxes", TORCH_BOX(&match_boxes));
}

}  // namespace detlight
