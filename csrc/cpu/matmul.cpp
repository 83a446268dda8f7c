#include "cpu/fma.h"  // first

#include "matmul.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <utility>

#include "cpu/packing.h"

namespace detlight {
namespace {

using V = Vec<float>;
constexpr int kDepth = 256, kRows = 96, kColumns = 512;          // the blocks about fill a second-level cache
constexpr int kPanelRows = 12 * kRows;                           // which share one packed block of the right factor
constexpr int kLeftPitch = kDepth + 16, kPitch = kColumns + 16;  // powers of two would crowd a few cache sets
constexpr int kDenseRows = kVectorBytes == 64 ? 12 : 6;          // a dense tile is so many rows of one strip
constexpr int kSparseVectors = 8, kSparseColumns = kSparseVectors * kWide;  // a sparse tile is one row
constexpr int kWidthUnit = 64;  // of a panel: a multiple of kStrip and of kWindowChannels
constexpr int kMask = 64;       // steps of depth in one mask, whose part of the right factor fits the first-level cache
// The sparse tile loads a vector for each multiplication, which wide vectors can least afford.
constexpr float kDensest = kVectorBytes == 64 ? 0.3 : 0.75;

using Left = Packed<kLeftPitch, kStrip>;
using Right = Packed<kStrip, kDepth * kStrip>;

struct Room {
  alignas(64) float left[kRows * kLeftPitch];
  alignas(64) float right[kDepth * kColumns];
  alignas(64) float sums[kPanelRows * kPitch];
  alignas(64) V sparse_sums[kRows][kSparseVectors];
  uint64_t nonzero[kDepth / kMask][kRows + 1];
  Prefetcher next_step;
};

template <bool Paired>
[[gnu::always_inline]] inline void multiply_add(V& sum, V left, V right) {
  if constexpr (Paired) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
  } else {
    sum += left * right;
  }
}

// Unlike arithmetic, this keeps the bits of a pair.
V broadcast(const float* word) { return V(Words{} + load<uint32_t>(word)); }

template <bool Paired, int Vectors>
[[gnu::noinline]] void multiply_dense(const float* left, const float* right, int depth, float* totals, bool adds,
                                      Prefetcher::Share ahead) {
  V sums[kDenseRows][Vectors] = {};
  for (int row = 0; adds && row < kDenseRows; ++row) {
    for (int column = 0; column < Vectors * kWide; column += 16) __builtin_prefetch(totals + row * kPitch + column);
  }
  ahead.fetch_from(depth);
  for (int k = 0; k < depth; ++k, ++left, right += kStrip) {
    if (k < ahead.count) ahead.fetch(k);
#pragma GCC unroll 24
    for (int i = 0; i < kDenseRows * Vectors; ++i) {
      const int row = i / Vectors, vector = i % Vectors;
      multiply_add<Paired>(sums[row][vector], broadcast(left + row * kLeftPitch), load<V>(right + vector * kWide));
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < kDenseRows * Vectors; ++i) {
    float* total = totals + i / Vectors * kPitch + i % Vectors * kWide;
    store(total, adds ? sums[i / Vectors][i % Vectors] + load<V>(total) : sums[i / Vectors][i % Vectors]);
  }
}

// The same sums in the same order for kSparseColumns columns, without the terms whose left word is zero.
template <bool Paired>
[[gnu::noinline]] void multiply_sparse(Room& room, const float* right, int rows, int depth, float* totals, bool adds) {
  for (int start = 0; start < depth; start += kMask, right += kMask * kStrip) {
    const uint64_t* masks = room.nonzero[start / kMask];
    uint64_t next_bits = masks[0];  // read a row ahead, since the end of each row's loop is mispredicted
    for (int row = 0; row < rows; ++row) {
      const float* left = Left{room.left}.at(row, start);
      const bool is_last = start + kMask >= depth;
      if (start == 0) room.next_step.next_share().fetch_from(0);
      V sums[kSparseVectors];
#pragma GCC unroll 8
      for (int i = 0; i < kSparseVectors; ++i) sums[i] = start ? room.sparse_sums[row][i] : V{};
      for (uint64_t bits = std::exchange(next_bits, masks[row + 1]); bits; bits &= bits - 1) {
        const size_t k = __builtin_ctzll(bits);
        const float* factors = right + k * kStrip;
#pragma GCC unroll 8
        for (int i = 0; i < kSparseVectors; ++i) {
          multiply_add<Paired>(sums[i], broadcast(left + k),
                               load<V>(factors + i / 2 * kDepth * kStrip + i % 2 * kWide));
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < kSparseVectors; ++i) {
        float* total = totals + row * kPitch + i * kWide;
        is_last ? store(total, adds ? sums[i] + load<V>(total) : sums[i]) : void(room.sparse_sums[row][i] = sums[i]);
      }
    }
  }
}

// Marks the words of the left block that are not zero, and returns whether skipping the others pays.
bool find_nonzero(Room& room, int rows, int depth) {
  int count = 0;
  for (int row = 0; row < rows; ++row) {
    for (int start = 0; start < depth; start += kMask) {
      uint64_t bits = 0;
      for (int k = 0; k < kMask; k += kWide) {
        bits |= uint64_t(nonzero_lanes(load<Words>(Left{room.left}.at(row, start) + k))) << k;
      }
      room.nonzero[start / kMask][row] = bits &= ~uint64_t(0) >> std::max(0, start + kMask - depth);
      count += __builtin_popcountll(bits);
    }
    if (row == 7 && count > (1 + kDensest) / 2 * 8 * depth) return false;  // the other rows will be much the same
  }
  return count < kDensest * rows * depth;
}

// The result is cut into panels, which the threads take one at a time.
struct Panels {
  int64_t height, width, down, across, count;

  // Large panels repay the packing of the factors, but every thread needs an equal share.
  Panels(const Matmul& task, int64_t threads) {
    const auto side = [](int64_t whole, int64_t parts, int unit) { return divide_up(whole, parts * unit) * unit; };
    down = divide_up(task.rows, kPanelRows);
    // Panels that must be cut down for more threads stay nearer to squares if they start out narrow.
    const bool are_few = task.batch * down * divide_up(task.columns, kColumns) < threads;
    width = side(task.columns, divide_up(task.columns, are_few ? kColumns / 2 : kColumns), kWidthUnit);
    across = divide_up(task.columns, width);
    const auto is_fair = [&] {
      const int64_t alike = task.batch * down * (task.columns % width ? 1 : across);
      return task.batch * down * across >= 8 * threads || alike % threads == 0;
    };
    while (!is_fair()) ++down;
    height = side(task.rows, down, kDenseRows), down = divide_up(task.rows, height);
    count = task.batch * down * across;
  }
};

// A block of the left factor times one of the right. A panel's steps go down its rows, and then on in depth.
struct Step {
  const Matmul* task;
  const Panels* panels;
  int64_t panel;
  int64_t matrix, top, bottom, column, k = 0, row;

  Step(const Matmul* task, const Panels* panels, int64_t panel) : task(task), panels(panels), panel(panel) {
    const int64_t down = panels->down, across = panels->across, height = panels->height;
    matrix = panel / down / across, column = panel / down % across * panels->width;
    row = top = panel % down * height, bottom = std::min(task->rows, top + height);
  }

  int rows() const { return std::min<int64_t>(kRows, bottom - row); }
  int columns() const { return std::min<int64_t>(panels->width, task->columns - column); }
  int depth() const { return std::min<int64_t>(kDepth, task->depth - k); }
  bool ends_sums() const { return k + kDepth >= task->depth; }
  int64_t result_offset() const { return (matrix * task->rows + row) * task->columns + column; }
  Block left() const { return Block::at(task->left, matrix, row, k, rows(), depth()); }
  Block right() const { return Block::at(task->right, matrix, k, column, depth(), columns()); }

  // `untaken` is the first panel that no thread has begun.
  Step next(std::atomic<int64_t>& untaken) const {
    Step step = *this;
    if ((step.row += kRows) < bottom) return step;
    step.row = top, step.k += kDepth;
    return ends_sums() ? Step(task, panels, untaken++) : step;
  }

  void prefetch(Prefetcher& prefetcher) const {
    if (row == top) right().prefetch(prefetcher);
    left().prefetch(prefetcher);
    const int size = task->result.size();
    for (const void* data : {task->epilogue.addend, static_cast<const void*>(task->result.data)}) {
      for (int y = 0; data && ends_sums() && y < rows(); ++y) {
        prefetcher.add(static_cast<const char*>(data) + (result_offset() + y * task->columns) * size, columns() * size);
      }
    }
  }
};

[[gnu::noinline]] void finish_rows(const Step& step, const float* totals, int first, int end) {
  const Epilogue epilogue = step.task->epilogue;
  const int64_t columns = step.columns(), channel = step.column, stride = step.task->columns;
  step.task->result.visit([&, start = step.result_offset()](auto* result) {
    for (int row = first; row < end; ++row) {
      const auto finish_at = [&](int x, int count) {
        finish(epilogue, load<V>(totals + row * kPitch + x), channel + x, result, start + row * stride + x, count);
      };
      int x = 0;
      for (; x + kWide <= columns; x += kWide) finish_at(x, kWide);
      if (x < columns) finish_at(x, columns - x);
    }
  });
}

template <bool Paired>
void take_step(Room& room, const Step& step) {
  const Left left{room.left};
  const Right right{room.right};
  if (step.row == step.top) right.fill<Paired, false>(step.right());
  left.fill<Paired, true>(step.left());

  const int rows = step.rows(), columns = step.columns(), depth = divide_up(step.depth(), 1 + Paired);
  const bool adds = step.k > 0, skips_zeros = columns >= kSparseColumns && find_nonzero(room, rows, depth);
  const int sparse = skips_zeros ? columns - columns % kSparseColumns : 0;
  float* totals = room.sums + (step.task->depth > kDepth ? step.row - step.top : 0) * kPitch;
  room.next_step.divide(rows * sparse / kSparseColumns +
                        divide_up(rows, kDenseRows) * divide_up(columns - sparse, kStrip));
  for (int x = 0; x < sparse; x += kSparseColumns) {
    multiply_sparse<Paired>(room, right.at(0, x), rows, depth, totals + x, adds);
  }
  for (int y = 0; y < rows; y += kDenseRows) {
    for (int x = sparse; x < columns; x += kStrip) {
      const auto multiply = columns - x > kWide ? multiply_dense<Paired, 2> : multiply_dense<Paired, 1>;
      multiply(left.at(y, 0), right.at(0, x), depth, totals + y * kPitch + x, adds, room.next_step.next_share());
    }
    if (step.ends_sums()) finish_rows(step, totals, y, std::min(rows, y + kDenseRows));
  }
}

}  // namespace

void run(const Matmul& task) {
  if (task.batch * task.rows * task.columns == 0) return;
  const Panels panels(task, thread_count());
  const int64_t threads = std::min<int64_t>(panels.count, thread_count());
  const auto take = task.left.values.is_bf16 && multiplies_pairs() ? take_step<kKnowsPairs> : take_step<false>;
  std::atomic<int64_t> untaken = threads;
  parallel_for(threads, [&](int64_t first) {
    thread_local const auto room = std::make_unique<Room>();
    for (Step step(&task, &panels, first); step.panel < panels.count;) {
      const Step next = step.next(untaken);
      room->next_step.clear();
      if (next.panel < panels.count) next.prefetch(room->next_step);
      take(*room, step);
      step = next;
    }
  });
}

}  // namespace detlight
