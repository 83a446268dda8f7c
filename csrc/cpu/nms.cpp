// Each candidate, best first, is tested against the kept boxes near it, a vector of them at a time.
#include "nms.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <vector>

#include "cpu/simd.h"

namespace detlight {
namespace {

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

// One axis of a grid over box centres. If IoU > t, the centres are at most (1 - t) / 2t of either box's side apart:
// its reach. Cells are no smaller than the mean reach, so that a box reaches only a few.
template <class T>
class GridAxis {
 public:
  int cells = 1;

  GridAxis(const Box<T>* boxes, const std::vector<Candidate<T>>& candidates, T Box<T>::* low, T Box<T>::* high, T t) {
    if (candidates.size() < 128 || !(t > 0 && t < 1)) return;
    T first = INFINITY, last = -INFINITY, sides = 0, samples = 0;
    for (size_t i = 0; i < candidates.size(); i += candidates.size() / 64, ++samples) {
      const Box<T>& box = boxes[candidates[i].index];
      first = smaller(first, centre(box.*low, box.*high));
      last = larger(last, centre(box.*low, box.*high));
      sides += std::fabs(box.*high - box.*low);
    }
    reach_ = (1 - t) / (2 * t) * T(1.01) + T(1e-4);  // the excess covers rounding in the IoU
    const T most = smaller(T(64), std::sqrt(T(candidates.size())) / 4);
    cells = int(clamp((last - first) / (2 * reach_ * sides / samples), T(1), most));
    origin_ = first, density_ = cells / (last - first);
  }

  int home(T low, T high) const { return cell(centre(low, high)); }

  std::pair<int, int> reached(T low, T high) const {
    const T middle = centre(low, high);
    const T reach = (high - low) * reach_ + std::fabs(middle) * 4 * std::numeric_limits<T>::epsilon();
    return {cell(middle - reach), cell(middle + reach)};
  }

 private:
  static T centre(T low, T high) { return (low + high) / 2; }
  int cell(T position) const { return int(clamp((position - origin_) * density_, T(0), T(cells - 1))); }

  T origin_ = 0, density_ = 0, reach_ = 0;
};

// The kept boxes, each listed in every cell that it reaches, so that a candidate need look only in its own.
template <class T>
class KeptBoxes {
 public:
  KeptBoxes(const Box<T>* boxes, const std::vector<Candidate<T>>& candidates, T threshold)
      : threshold_(threshold),
        x_(boxes, candidates, &Box<T>::x1, &Box<T>::x2, threshold),
        y_(boxes, candidates, &Box<T>::y1, &Box<T>::y2, threshold),
        cells_(x_.cells * y_.cells) {
    blocks_.reserve(cells_.size() + candidates.size() / kLanes<T>);
  }

  bool suppress(const Box<T>& box, int64_t group) const {
    const Box<Vec<T>> candidate = splat_box(box);
    const Cell& cell = cells_[y_.home(box.y1, box.y2) * x_.cells + x_.home(box.x1, box.x2)];
    for (int64_t at = cell.newest; at >= 0; at = blocks_[at].older) {
      const Block& block = blocks_[at];
      const auto same_group = (block.group_low == int32_t(group)) & (block.group_high == int32_t(group >> 32));
      if (any((iou(block.boxes, candidate) > threshold_) & same_group)) return true;
    }
    return false;
  }

  void add(const Box<T>& box, int64_t group) {
    const auto [top, bottom] = y_.reached(box.y1, box.y2);
    const auto [left, right] = x_.reached(box.x1, box.x2);
    for (int y = top; y <= bottom; ++y) {
      for (int x = left; x <= right; ++x) {
        Cell& cell = cells_[y * x_.cells + x];
        const int lane = cell.count++ % kLanes<T>;
        if (lane == 0) {
          blocks_.push_back(Block{splat_box(Box<T>{NAN, NAN, NAN, NAN}), IntVec<T>{}, IntVec<T>{},
                                  cell.newest});  // NaN suppresses nothing
          cell.newest = blocks_.size() - 1;
        }
        Block& block = blocks_[cell.newest];
        set_lane(block.boxes, lane, box);
        block.group_low[lane] = int32_t(group), block.group_high[lane] = int32_t(group >> 32);
      }
    }
  }

 private:
  struct Block {
    Box<Vec<T>> boxes;
    IntVec<T> group_low, group_high;
    int64_t older;
  };
  struct Cell {
    int64_t newest = -1;
    uint32_t count = 0;
  };

  T threshold_;
  GridAxis<T> x_, y_;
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
  sort_by_rank(candidates);

  KeptBoxes<T> kept(boxes, candidates, task.iou_threshold);
  int64_t* keep = task.keep + segment * task.top_k;
  int64_t count = 0;
  for (size_t i = 0; i < found && count < task.top_k; ++i) {
    const int64_t index = candidates[i].index, group = task.group(segment, index);
    if (kept.suppress(boxes[index], group)) continue;
    kept.add(boxes[index], group);
    keep[count++] = index;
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
