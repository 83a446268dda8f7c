// Finding the boxes that overlap a given one, for soft-NMS and voting. If the boxes of a vector lie close together,
// most vectors miss altogether and their arithmetic can be skipped.
#pragma once

#include <numeric>
#include <vector>

#include "cpu/simd.h"

namespace detlight {

// The indices below `size` that are `wanted`, sorted by the cell of a coarse grid in which the box's centre lies.
template <class T, class Wanted>
std::vector<int32_t> neighbours_together(const Box<T>* boxes, int64_t size, const Wanted& wanted) {
  constexpr int kRows = 6, kColumns = 32;
  std::vector<int32_t> indices;
  Box<T> hull = kNoBoxes<T>;
  for (int32_t i = 0; i < size; ++i) {
    if (wanted(i)) indices.push_back(i), hull = enclosing(hull, boxes[i]);
  }
  const T per_row = kRows / (hull.y2 - hull.y1), per_column = kColumns / (hull.x2 - hull.x1);
  const auto cell = [&](const Box<T>& box) {
    return int(clamp(((box.y1 + box.y2) / 2 - hull.y1) * per_row, T(0), T(kRows - 1))) * kColumns +
           int(clamp(((box.x1 + box.x2) / 2 - hull.x1) * per_column, T(0), T(kColumns - 1)));
  };
  int32_t starts[kRows * kColumns] = {};
  for (const int32_t i : indices) ++starts[cell(boxes[i])];
  std::exclusive_scan(starts, starts + kRows * kColumns, starts, 0);
  std::vector<int32_t> sorted(indices.size());
  for (const int32_t i : indices) sorted[starts[cell(boxes[i])]++] = i;
  return sorted;
}

// Calls visit(block) for each block that has any of its `boxes` overlapping `box`.
template <class Block, class V, class Visit>
void for_each_overlapping(std::vector<Block>& blocks, const Box<V>& box, const Visit& visit) {
  for (Block& block : blocks) {
    const Box<V>& others = block.boxes;
    if (any((others.x1 < box.x2) & (others.x2 > box.x1) & (others.y1 < box.y2) & (others.y2 > box.y1))) visit(block);
  }
}

}  // namespace detlight
