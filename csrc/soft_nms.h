// Soft-NMS (Bodla et al., 2017) of S independent segments of N boxes.
#pragma once

#include "box.h"

namespace detlight {

enum class Decay { kHard, kLinear, kGaussian };

template <class T>
struct SoftNmsTask {
  int64_t segments, size, top_k;
  const Box<T>* boxes;  // [S, N]
  const T* scores;      // [S, N]
  Decay method;
  T sigma, iou_threshold, score_threshold;
  int64_t* keep;   // [S, top_k], padded with -1
  T* kept_scores;  // [S, top_k], padded with 0
  T* workspace;    // CUDA only: [S, N]

  static constexpr T kGone = -INFINITY;  // the score of a box that has left the pool

  template <class V>
  HOST_DEVICE V drop_if_low(V score) const {
    return score > score_threshold ? score : kGone - V{};
  }

  // The score of a box after one that it overlaps by `overlap` has been chosen.
  template <class V>
  HOST_DEVICE V decay(V score, V overlap) const {
    if (method == Decay::kHard) return overlap > iou_threshold ? kGone - V{} : score;
    if (method == Decay::kLinear) return drop_if_low<V>(overlap > iou_threshold ? score * (1 - overlap) : score);
    return drop_if_low<V>(overlap > 0 ? score * exponential<V>(overlap * overlap * (-1 / sigma)) : score);
  }
};

template <class T>
void run(const SoftNmsTask<T>& task);

}  // namespace detlight
