// Each box's best target, without the boxes x targets matrix.
#pragma once

#include "box.h"

namespace detlight {

template <class T>
struct MatchTask {
  int64_t images, size, target_count;
  const Box<T>* boxes;    // [B, N] or [N]
  int64_t box_stride;     // N or 0
  const Box<T>* targets;  // [B, G]
  const bool* positive;   // [B, G]
  const bool* ignored;    // [B, G]
  T* iou;                 // [B, N]
  int64_t* index;         // [B, N]
  bool* is_best;          // [B, N]
  T* ignored_cover;       // [B, N]
  T* target_best;         // [B, G] zeros, to be filled with each target's highest IoU
};

template <class T>
void run(const MatchTask<T>& task);

}  // namespace detlight
