// Brings what comes next into the cache a line at a time, so that arithmetic hides the wait for memory.
#pragma once

#include <algorithm>
#include <array>

#include "runtime.h"

namespace detlight {

class Prefetcher {
 public:
  struct Share {
    const char* const* lines;
    int count;

    void fetch(int number) const { __builtin_prefetch(lines[number], 0, 2); }
    void fetch_from(int number) const {
      for (; number < count; ++number) fetch(number);
    }
  };

  void clear() { count_ = taken_ = 0; }

  void add(const char* start, int64_t bytes) {
    if (count_ + kLongest > int(lines_.size())) return;
    const char** lines = lines_.data() + count_;
    for (int i = 0; i < kLongest; ++i) lines[i] = start + i * kLine;  // a fixed count makes this a few vector stores
    count_ += std::min<int64_t>(divide_up(bytes, kLine), kLongest);
  }

  void divide(int shares) { share_ = divide_up(count_, shares); }

  Share next_share() {
    const int count = std::min(share_, count_ - taken_);
    return {lines_.data() + (taken_ += count) - count, count};
  }

 private:
  static constexpr int kLine = 64, kLongest = 16;  // bytes in a line, and lines in one `add`
  std::array<const char*, 8192> lines_;            // half of a second-level cache
  int count_ = 0, taken_ = 0, share_ = 0;
};

}  // namespace detlight
