// Box maths for both back ends. V is a number or, on the CPU, a vector of numbers.
//
// The operations and their order are torchvision's, and the build forbids fused multiply-adds, so IoUs are equal to
// the last bit and the same boxes fall on the same side of a threshold.
#pragma once

#include <cmath>

#include "runtime.h"

namespace detlight {

// Both return `a` if either is NaN.
template <class V>
HOST_DEVICE V larger(V a, V b) {
  return b > a ? b : a;
}

template <class V>
HOST_DEVICE V smaller(V a, V b) {
  return b < a ? b : a;
}

// Returns `low` for NaN.
template <class V>
HOST_DEVICE V clamp(V value, V low, V high) {
  return smaller(high, larger(low, value));
}

template <class V>
HOST_DEVICE V exponential(V x) {
  return std::exp(x);
}

template <class V>
struct alignas(sizeof(V) > 16 ? sizeof(V) : 16) Box {
  V x1, y1, x2, y2;
};

template <class V>
HOST_DEVICE V area(const Box<V>& box) {
  return (box.x2 - box.x1) * (box.y2 - box.y1);
}

template <class V>
HOST_DEVICE V intersection(const Box<V>& a, const Box<V>& b) {
  const V width = larger(V{}, smaller(a.x2, b.x2) - larger(a.x1, b.x1));
  const V height = larger(V{}, smaller(a.y2, b.y2) - larger(a.y1, b.y1));
  return width * height;
}

template <class T>
constexpr Box<T> kNoBoxes = {INFINITY, INFINITY, -INFINITY, -INFINITY};  // the hull of nothing

// Passes over NaN coordinates of `box`.
template <class T>
Box<T> enclosing(const Box<T>& hull, const Box<T>& box) {
  return {smaller(hull.x1, box.x1), smaller(hull.y1, box.y1), larger(hull.x2, box.x2), larger(hull.y2, box.y2)};
}

// NaN for two empty boxes or a NaN coordinate, so that any `iou > x` is then false.
template <class V>
HOST_DEVICE V iou(const Box<V>& a, const Box<V>& b) {
  const V shared = intersection(a, b);
  return shared / (area(a) + area(b) - shared);
}

// Zero or NaN if either box is empty or has a NaN coordinate.
template <class V>
HOST_DEVICE V share_inside(const Box<V>& box, const Box<V>& region) {
  return intersection(region, box) / area(box);
}

// The largest T that is at most `threshold`: exceeding it in T is the same as exceeding `threshold` in double.
template <class T>
T round_down(double threshold) {
  const T rounded = static_cast<T>(threshold);
  return rounded > threshold ? std::nextafter(rounded, T(-INFINITY)) : rounded;
}

}  // namespace detlight
