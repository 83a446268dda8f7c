// Variance voting (He et al., 2019): each kept box moves to the weighted mean of the boxes that overlap it.
#pragma once

#include "box.h"

namespace detlight {

template <class T>
struct VotingTask {
  int64_t segments, size, kept;
  const Box<T>* boxes;      // [S, N]
  const Box<T>* variances;  // [S, N]
  const bool* valid;        // [S, N]
  const int64_t* keep;      // [S, K]; -1 gives zeros, and any other index outside the segment NaN
  T sigma_t;
  Box<T>* voted;  // [S, K]

  HOST_DEVICE bool has_box(int64_t index) const { return index >= 0 && index < size; }
  HOST_DEVICE static Box<T> without_box(int64_t index) {
    const T fill = index == -1 ? T(0) : T(NAN);
    return {fill, fill, fill, fill};
  }
};

// The weight of each coordinate's vote: finite for a variance of zero, and none for NaN.
template <class T>
HOST_DEVICE Box<T> precisions(const Box<T>& variances) {
  const auto invert = [](T variance) { return variance == variance ? 1 / larger(variance, T(1e-20)) : T(0); };
  return {invert(variances.x1), invert(variances.y1), invert(variances.x2), invert(variances.y2)};
}

// Sums shifts from the kept box rather than coordinates, which keeps float32 accurate far from the origin.
template <class V>
struct Tally {
  V shifts[4] = {}, weights[4] = {};

  template <class T>
  HOST_DEVICE void add(const Box<V>& kept, const Box<V>& voter, const Box<V>& precision, T sigma_t) {
    const V overlap = iou(kept, voter), gap = 1 - overlap;
    const V closeness = exponential<V>(gap * gap * (-1 / sigma_t));
    const auto vote = [&](int axis, V shift, V certainty) {
      shifts[axis] += overlap > 0 ? closeness * certainty * shift : V{};
      weights[axis] += overlap > 0 ? closeness * certainty : V{};
    };
    vote(0, voter.x1 - kept.x1, precision.x1);
    vote(1, voter.y1 - kept.y1, precision.y1);
    vote(2, voter.x2 - kept.x2, precision.x2);
    vote(3, voter.y2 - kept.y2, precision.y2);
  }

  // `total` adds up the lanes among which the voters were divided. A box without votes stays where it is.
  template <class T, class Total>
  HOST_DEVICE Box<T> move(const Box<T>& kept, Total total) const {
    const auto mean = [&](int axis) {
      const T shift = total(shifts[axis]), weight = total(weights[axis]);
      return weight > 0 ? shift / weight : T(0);
    };
    return {kept.x1 + mean(0), kept.y1 + mean(1), kept.x2 + mean(2), kept.y2 + mean(3)};
  }
};

template <class T>
void run(const VotingTask<T>& task);

}  // namespace detlight
