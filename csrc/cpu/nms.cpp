// Each candidate, best first, is tested against the kept boxes of its group near it, a vector of them at a time.
#include "nms.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <vector>

#include "cpu/simd.h"

namespace detlight {
namespace {

constexpr size_t kFewestBeyondCache = 4096;

template <class T>
struct Candidate {
  Bits<T> rank;
  int32_t index;
};

// An integer that rises as the score falls. NaN comes first and the two zeros tie, as in torch.sort.
template <class T>
Bits<T> rank_of(T score) {
  constexpr Bits<T> kSign = Bits<T>(1) << (8 * sizeof(T) - 1);
  const T normal = score + 0;
  const auto bits = load<Bits<T>>(&normal);
  return score != score ? 0 : bits & kSign ? bits : ~bits ^ kSign;
}

// Stable. A comparison sort would take longer than the suppression itself, so long lists are sorted by radix.
template <class T>
void sort_by_rank(std::vector<Candidate<T>>& candidates) {
  if (candidates.size() < 64) {
    return std::stable_sort(candidates.begin(), candidates.end(), [](auto a, auto b) { return a.rank < b.rank; });
  }
  uint32_t starts[sizeof(T)][256] = {};
  for (const auto& candidate : candidates) {
    for (size_t byte = 0; byte < sizeof(T); ++byte) ++starts[byte][candidate.rank >> 8 * byte & 255];
  }
  std::vector<Candidate<T>> sorted(candidates.size());
  for (size_t byte = 0; byte < sizeof(T); ++byte) {
    std::exclusive_scan(starts[byte], starts[byte] + 256, starts[byte], 0u);
    for (const auto& candidate : candidates) sorted[starts[byte][candidate.rank >> 8 * byte & 255]++] = candidate;
    candidates.swap(sorted);
  }
}

// The candidates' groups, numbered from 0 by a hash table, since ids may be any integers.
class Groups {
 public:
  std::vector<int32_t> sizes;

  template <class T>
  Groups(const NmsTask<T>& task, int64_t segment, const std::vector<Candidate<T>>& candidates) {
    if (!task.groups) {
      sizes = {int32_t(candidates.size())};
      return;
    }
    int bits = 1;
    while (size_t(1) << bits < 2 * candidates.size()) ++bits;
    std::vector<int32_t> first_members(size_t(1) << bits, -1);
    numbers_.resize(task.size);
    sizes.reserve(smaller<size_t>(candidates.size(), 128));
    const int64_t* ids = task.groups + segment * task.group_stride;
    for (size_t start = 0, end; start < candidates.size(); start = end) {  // equal ids often come in runs
      const int32_t index = candidates[start].index;
      size_t slot = uint64_t(ids[index]) * 0x9e3779b97f4a7c15 >> (64 - bits);
      while (first_members[slot] >= 0 && ids[first_members[slot]] != ids[index]) {
        slot = (slot + 1) & (first_members.size() - 1);
      }
      if (first_members[slot] < 0) {
        first_members[slot] = index, numbers_[index] = sizes.size();
        sizes.push_back(0);
      }
      const int32_t number = numbers_[first_members[slot]];
      for (end = start; end < candidates.size() && ids[candidates[end].index] == ids[index]; ++end) {
        numbers_[candidates[end].index] = number;
      }
      sizes[number] += end - start;
    }
  }

  int32_t of(int32_t index) const { return numbers_.empty() ? 0 : numbers_[index]; }

  // The candidates' indices, one group after the other and otherwise in their order.
  template <class T>
  std::vector<int32_t> together(const std::vector<Candidate<T>>& candidates) const {
    std::vector<int32_t> starts(sizes.size()), indices(candidates.size());
    std::exclusive_scan(sizes.begin(), sizes.end(), starts.begin(), 0);
    for (const auto& candidate : candidates) indices[starts[of(candidate.index)]++] = candidate.index;
    return indices;
  }

 private:
  std::vector<int32_t> numbers_;
};

// One axis of a grid over box centres. If IoU > t, the centres are at most (1 - t) / 2t of either box's side apart:
// its reach. Cells are no smaller than the mean reach, so that a box reaches only a few.
template <class T>
class GridAxis {
 public:
  static constexpr size_t kFewestBoxes = 128;  // fewer share one cell

  GridAxis(const Box<T>* boxes, const std::vector<Candidate<T>>& candidates, T Box<T>::* low, T Box<T>::* high, T t) {
    if (candidates.size() < kFewestBoxes || !(t > 0 && t < 1)) return;
    T first = INFINITY, last = -INFINITY, sides = 0, samples = 0;
    for (size_t i = 0; i < candidates.size(); i += candidates.size() / 64, ++samples) {
      const Box<T>& box = boxes[candidates[i].index];
      first = smaller(first, centre(box.*low, box.*high));
      last = larger(last, centre(box.*low, box.*high));
      sides += std::fabs(box.*high - box.*low);
    }
    reach_ = (1 - t) / (2 * t) * T(1.01) + T(1e-4);  // the excess covers rounding in the IoU
    finest_ = (last - first) / (2 * reach_ * sides / samples);
    origin_ = first, density_ = 1 / (last - first);
  }

  int cells_for(size_t boxes) const {
    return boxes < kFewestBoxes ? 1 : int(clamp(finest_, T(1), std::sqrt(T(boxes)) / 4));
  }

  int home(T low, T high, int cells) const { return cell(centre(low, high), cells); }

  std::pair<int, int> reached(T low, T high, int cells) const {
    const T middle = centre(low, high);
    const T reach = (high - low) * reach_ + std::fabs(middle) * 4 * std::numeric_limits<T>::epsilon();
    return {cell(middle - reach, cells), cell(middle + reach, cells)};
  }

 private:
  static T centre(T low, T high) { return (low + high) / 2; }
  int cell(T position, int cells) const {
    return int(clamp((position - origin_) * (density_ * cells), T(0), T(cells - 1)));
  }

  T origin_ = 0, density_ = 0, reach_ = 0, finest_ = 1;
};

// The kept boxes, each listed in every cell that it reaches, so that a candidate need look only in its own. Each
// group has a grid of its own, as fine as its size warrants.
template <class T>
class KeptBoxes {
 public:
  KeptBoxes(const Box<T>* boxes, const std::vector<Candidate<T>>& candidates, const Groups& groups, T threshold)
      : threshold_(threshold),
        x_(boxes, candidates, &Box<T>::x1, &Box<T>::x2, threshold),
        y_(boxes, candidates, &Box<T>::y1, &Box<T>::y2, threshold) {
    int cells = 0;
    grids_.reserve(groups.sizes.size());
    for (const int32_t size : groups.sizes) {
      grids_.push_back({cells, y_.cells_for(size), x_.cells_for(size)});
      cells += grids_.back().rows * grids_.back().columns;
    }
    cells_.resize(cells);
    blocks_.reserve(cells + candidates.size() / kLanes<T>);
  }

  bool suppress(const Box<T>& box, int32_t group) const {
    const Box<Vec<T>> candidate = splat_box(box);
    const auto [first, rows, columns] = grids_[group];
    const Cell& cell = cells_[first + y_.home(box.y1, box.y2, rows) * columns + x_.home(box.x1, box.x2, columns)];
    for (int64_t at = cell.newest; at >= 0; at = blocks_[at].older) {
      if (any(iou(blocks_[at].boxes, candidate) > threshold_)) return true;
    }
    return false;
  }

  void add(const Box<T>& box, int32_t group) {
    const auto [first, rows, columns] = grids_[group];
    const auto [top, bottom] = y_.reached(box.y1, box.y2, rows);
    const auto [left, right] = x_.reached(box.x1, box.x2, columns);
    for (int y = top; y <= bottom; ++y) {
      for (int x = left; x <= right; ++x) {
        Cell& cell = cells_[first + y * columns + x];
        const int lane = cell.count++ % kLanes<T>;
        if (lane == 0) {
          blocks_.push_back(Block{splat_box(Box<T>{NAN, NAN, NAN, NAN}), cell.newest});  // NaN suppresses nothing
          cell.newest = blocks_.size() - 1;
        }
        set_lane(blocks_[cell.newest].boxes, lane, box);
      }
    }
  }

 private:
  struct Block {
    Box<Vec<T>> boxes;
    int64_t older;
  };
  struct Cell {
    int64_t newest = -1;
    uint32_t count = 0;
  };
  struct Grid {
    int first_cell, rows, columns;
  };

  T threshold_;
  GridAxis<T> x_, y_;
  std::vector<Grid> grids_;
  std::vector<Cell> cells_;
  std::vector<Block> blocks_;
};

template <class T>
void suppress_segment(const NmsTask<T>& task, int64_t segment) {
  const Box<T>* boxes = task.boxes + segment * task.size;
  const T* scores = task.scores + segment * task.size;
  std::vector<Candidate<T>> candidates(task.size);
  size_t found = 0;
  for (int32_t i = 0; i < task.size; ++i) {
    if (task.is_candidate(scores[i])) candidates[found++] = {rank_of(scores[i]), i};
  }
  candidates.resize(found);
  const Groups groups(task, segment, candidates);
  sort_by_rank(candidates);

  KeptBoxes<T> kept(boxes, candidates, groups, task.iou_threshold);
  const auto try_to_keep = [&](int32_t index) {
    const int32_t group = groups.of(index);
    if (kept.suppress(boxes[index], group)) return false;
    kept.add(boxes[index], group);
    return true;
  };
  // Where top-k saves nothing, groups are settled one after the other, so that their kept boxes stay in the cache.
  std::vector<char> stays;
  if (groups.sizes.size() > 1 && found >= kFewestBeyondCache && int64_t(found) <= task.top_k) {
    stays.resize(task.size);
    for (const int32_t index : groups.together(candidates)) stays[index] = try_to_keep(index);
  }
  int64_t* keep = task.keep + segment * task.top_k;
  int64_t count = 0;
  for (size_t i = 0; i < found && count < task.top_k; ++i) {
    const int32_t index = candidates[i].index;
    if (stays.empty() ? try_to_keep(index) : stays[index]) keep[count++] = index;
  }
  std::fill(keep + count, keep + task.top_k, -1);
  task.counts[segment] = count;
}

}  // namespace

template <class T>
void run(const NmsTask<T>& task) {
  parallel_for(task.segments, [&](int64_t segment) { suppress_segment(task, segment); });
}

template void run(const NmsTask<float>&);
template void run(const NmsTask<double>&);

}  // namespace detlight
