// Finding the boxes that overlap a given one, for soft-NMS and voting. If the boxes of a vector lie close together,
// most vectors miss altogether and their arithmetic can be skipped.
#pragma once

#include <numeric>
#include <vector>

#include "cpu/simd.h"

namespace detlight {

// The indices below `size` that are `wanted`, sorted by the cell of a grid in which the box's centre lies.
template <class T, class Wanted>
std::vector<int32_t> neighbours_together(const Box<T>* boxes, int64_t size, const Wanted& wanted) {
  std::vector<int32_t> indices;
  Box<T> hull = kNoBoxes<T>;
  for (int32_t i = 0; i < size; ++i) {
    if (wanted(i)) indices.push_back(i), hull = enclosing(hull, boxes[i]);
  }
  const int scale = larger(1, int(std::sqrt(indices.size() / 1000.0))), rows = 6 * scale, columns = 32 * scale;
  const T per_row = rows / (hull.y2 - hull.y1), per_column = columns / (hull.x2 - hull.x1);
  const auto cell = [&](const Box<T>& box) {
    return int(clamp(((box.y1 + box.y2) / 2 - hull.y1) * per_row, T(0), T(rows - 1))) * columns +
           int(clamp(((box.x1 + box.x2) / 2 - hull.x1) * per_column, T(0), T(columns - 1)));
  };
  std::vector<int32_t> starts(rows * columns);
  std::vector<int32_t> cells(indices.size());
  for (size_t i = 0; i < indices.size(); ++i) ++starts[cells[i] = cell(boxes[indices[i]])];
  std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), 0);
  std::vector<int32_t> sorted(indices.size());
  for (size_t i = 0; i < indices.size(); ++i) sorted[starts[cells[i]]++] = indices[i];
  return sorted;
}

template <class V>
auto meet(const Box<V>& a, const Box<V>& b) {
  return (a.x1 < b.x2) & (a.x2 > b.x1) & (a.y1 < b.y2) & (a.y2 > b.y1);
}

// Blocks with a vector of `boxes` each. A stretch of them has a hull, so a search skips distant stretches as a whole.
template <class T, class Block>
class BoxBlocks {
 public:
  static constexpr size_t kStretch = 32;
  std::vector<Block> blocks;

  explicit BoxBlocks(int64_t capacity) { blocks.reserve(divide_up(capacity, kLanes<T>)); }

  int64_t size() const { return size_; }
  size_t stretches() const { return hulls_.size(); }

  // Returns the box's lane in `blocks.back()`.
  int add(const Box<T>& box) {
    const int lane = size_t(size_++) % kLanes<T>;
    if (lane == 0 && blocks.size() % kStretch == 0) hulls_.push_back(kNoBoxes<T>);
    if (lane == 0) blocks.emplace_back();
    set_lane(blocks.back().boxes, lane, box);
    hulls_.back() = enclosing(hulls_.back(), box);
    return lane;
  }

  template <class Visit>
  void for_each_in(size_t stretch, const Visit& visit) {
    Block* const last = blocks.data() + smaller(blocks.size(), (stretch + 1) * kStretch);
    for (Block* block = blocks.data() + stretch * kStretch; block < last; ++block) visit(*block);
  }

  // Calls visit(block, stretch) for each block that has a box overlapping `box`.
  template <class Visit>
  void for_each_overlapping(const Box<T>& box, const Visit& visit) {
    const Box<Vec<T>> repeated = splat_box(box);
    for (size_t stretch = 0; stretch < hulls_.size(); ++stretch) {
      if (!meet(hulls_[stretch], box)) continue;
      for_each_in(stretch, [&](Block& block) {
        if (any(meet(block.boxes, repeated))) visit(block, stretch);
      });
    }
  }

 private:
  std::vector<Box<T>> hulls_;
  int64_t size_ = 0;
};

}  // namespace detlight
