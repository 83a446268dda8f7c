// The scheduler. Each warp runs alone as far as it can, and the order of warps and lanes is reversed from one barrier
// or block to the next, so a missing barrier tends to give a wrong result. A barrier or warp operation that only some
// of its threads reach stops the process.
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>

#include "cuda_runtime.h"

namespace detlight {
void* current_stream() { return nullptr; }
}  // namespace detlight

namespace emulator {
namespace {

constexpr int kMaxThreads = 1024, kWarp = 32, kStackBytes = 64 << 10;

enum class State { kAtWarp, kAtBarrier, kDone };

// setcontext makes a system call, so it only starts a fibre; the compiler's own setjmp switches from then on.
using Context = void* [5];

struct Fibre {
  Context context;
  State state;
  bool started;
  uint64_t offered;
  alignas(64) char stack[kStackBytes];
};

Fibre fibres[kMaxThreads];
Context scheduler;
const std::function<void()>* current_kernel;
uint64_t exchanged[kWarp];
bool barrier_vote, backwards;

[[noreturn]] void fail(const char* problem) {
  std::fprintf(stderr, "CUDA emulator: %s in block %u\n", problem, blockIdx.x);
  std::abort();
}

[[gnu::noinline]] void jump(Context to) { __builtin_longjmp(to, 1); }

[[gnu::noinline]] void wait_in(State state, uint64_t offered) {
  Fibre& self = fibres[threadIdx.x];
  self.state = state, self.offered = offered;
  if (!__builtin_setjmp(self.context)) jump(scheduler);
}

void fibre_main() {
  for (;; wait_in(State::kDone, 0)) (*current_kernel)();
}

[[gnu::noinline]] void resume(int thread) {
  Fibre& fibre = fibres[threadIdx.x = thread];
  if (__builtin_setjmp(scheduler)) return;
  if (fibre.started) jump(fibre.context);
  fibre.started = true;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = fibre.stack, .ss_size = kStackBytes};
  makecontext(&start, fibre_main, 0);
  setcontext(&start);
}

// Runs a warp until it has ended or waits at a barrier, and says which.
State run_warp(int first) {
  for (;;) {
    for (int i = 0; i < kWarp; ++i) resume(first + (backwards ? kWarp - 1 - i : i));
    for (int lane = 0; lane < kWarp; ++lane) {
      if (fibres[first + lane].state != fibres[first].state) fail("the lanes of a warp wait for different things");
      exchanged[lane] = fibres[first + lane].offered;
    }
    if (fibres[first].state != State::kAtWarp) return fibres[first].state;
  }
}

void run_block() {
  const int warps = blockDim.x / kWarp;
  for (;;) {
    backwards = !backwards;
    int ended = 0;
    for (int i = 0; i < warps; ++i) ended += run_warp((backwards ? warps - 1 - i : i) * kWarp) == State::kDone;
    if (ended == warps) return;
    if (ended) fail("some threads ended while others wait at a barrier");
    barrier_vote = false;
    for (unsigned thread = 0; thread < blockDim.x; ++thread) barrier_vote |= fibres[thread].offered;
  }
}

}  // namespace

void run_grid(dim3 grid, dim3 block, const std::function<void()>& kernel) {
  if (block.x % kWarp || block.y * block.z * grid.z != 1) fail("only whole warps in one dimension are emulated");
  gridDim = grid, blockDim = block, current_kernel = &kernel;
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) run_block();
  }
}

bool block_barrier(bool vote) {
  wait_in(State::kAtBarrier, vote);
  return barrier_vote;
}

const uint64_t* warp_exchange(unsigned mask, uint64_t own) {
  if (mask != 0xffffffff) fail("only operations of a whole warp are emulated");
  wait_in(State::kAtWarp, own);
  return exchanged;
}

}  // namespace emulator
