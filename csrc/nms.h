// Greedy non-maximum suppression of S independent segments of N boxes.
#pragma once

#include "box.h"

namespace detlight {

// CUDA takes the sorted candidates a strip at a time, so its workspace does not grow with N.
constexpr int kStrip = 1024;
constexpr int kStripWords = kStrip / 32;
constexpr int kNmsWorkspaceWords = (kStrip + 32) * kStripWords;

template <class T>
struct NmsTask {
  int64_t segments, size, top_k;
  const Box<T>* boxes;    // [S, N]
  const T* scores;        // [S, N]
  const int64_t* groups;  // [S, N], [N] or null
  int64_t group_stride;   // N or 0
  T iou_threshold;
  bool has_score_threshold;  // without one, even NaN is a candidate, and the best, as in torchvision
  T score_threshold;
  int64_t* keep;         // [S, top_k], padded with -1
  int64_t* counts;       // [S]
  const int64_t* order;  // CUDA only: [S, N], a stable descending sort of the scores
  bool by_group;         // CUDA only: `order` takes one group after the other instead, and so will `keep`
  uint32_t* workspace;   // CUDA only: [S, kNmsWorkspaceWords]

  HOST_DEVICE bool is_candidate(T score) const { return !has_score_threshold || score > score_threshold; }
  HOST_DEVICE int64_t group(int64_t segment, int64_t index) const {
    return groups ? groups[segment * group_stride + index] : 0;
  }
};

template <class T>
void run(const NmsTask<T>& task);

}  // namespace detlight
