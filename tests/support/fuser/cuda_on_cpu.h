// As much of CUDA as the generated kernels use, for g++. Each thread of a block is a coroutine.
//
// A warp runs on until it meets __syncthreads, and only then does the next warp start. So a missing barrier shows.

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static

static struct { unsigned x, y, z; } threadIdx, blockIdx;

inline unsigned __float_as_uint(float x) { unsigned bits; memcpy(&bits, &x, 4); return bits; }
inline float __uint_as_float(unsigned bits) { float x; memcpy(&x, &bits, 4); return x; }
inline float from_half(unsigned short bits) { _Float16 x; memcpy(&x, &bits, 2); return x; }
inline unsigned short to_half(float x) { _Float16 half = x; unsigned short bits; memcpy(&bits, &half, 2); return bits; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
#define __expf expf

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

enum State { AT_SHUFFLE, AT_BARRIER, FINISHED };
static const int MOST_THREADS = 1024, STACK_BYTES = 128 * 1024;
static struct { void* jump[5]; State state; unsigned shuffles; } threads[MOST_THREADS];
static void* scheduler[5];
static float exchanged[2][MOST_THREADS];
static void (*current_kernel)(const void*);
static const void* current_operands;

// swapcontext makes a system call each time, so it only starts the threads.
__attribute__((noinline)) static void jump_to(void** target) { __builtin_longjmp(target, 1); }
__attribute__((noinline)) static void switch_to(void** own, void** target) { if (!__builtin_setjmp(own)) jump_to(target); }

static void wait_at(State state) {
  threads[threadIdx.x].state = state;
  switch_to(threads[threadIdx.x].jump, scheduler);
}

inline void __syncthreads() { wait_at(AT_BARRIER); }

static float __shfl_xor_sync(unsigned, float x, int lanes) {
  float* values = exchanged[threads[threadIdx.x].shuffles++ % 2];
  values[threadIdx.x] = x;
  wait_at(AT_SHUFFLE);
  return values[threadIdx.x ^ lanes];
}

static void thread_main() {
  for (;;) {
    wait_at(FINISHED);
    current_kernel(current_operands);
  }
}

__attribute__((noinline)) static void start_thread() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = malloc(STACK_BYTES);
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, thread_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Returns 0, or 1 if the threads of a block did not all take the same way.
static int run_block(unsigned count) {
  do {
    for (unsigned first = 0; first < count; first += 32) {
      do {
        for (threadIdx.x = first; threadIdx.x < first + 32; threadIdx.x++) switch_to(scheduler, threads[threadIdx.x].jump);
        for (unsigned each = first; each < first + 32; each++) if (threads[each].state != threads[first].state) return 1;
      } while (threads[first].state == AT_SHUFFLE);
      if (threads[first].state != threads[0].state) return 1;
    }
  } while (threads[0].state == AT_BARRIER);
  return 0;
}

template <class Operands> int run_grid(void (*kernel)(Operands), unsigned count, const unsigned* grid, const void* operands) {
  static unsigned started;
  static void (*typed)(Operands);
  for (; started < count; started++) threadIdx.x = started, start_thread();
  typed = kernel;
  current_kernel = [](const void* bytes) { Operands copy; memcpy(&copy, bytes, sizeof copy); typed(copy); };
  current_operands = operands;
  for (blockIdx.z = 0; blockIdx.z < grid[2]; blockIdx.z++)
    for (blockIdx.y = 0; blockIdx.y < grid[1]; blockIdx.y++)
      for (blockIdx.x = 0; blockIdx.x < grid[0]; blockIdx.x++)
        if (run_block(count)) return 1;
  return 0;
}
