// What Python cannot ask of the processor and the C library itself.
#include <cstdlib>

#ifdef __GLIBC__
#include <malloc.h>
#endif

extern "C" int is_amd_processor() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd") != 0;
#else
  return 0;
#endif
}

// glibc hands a step's freed tensors back to the system, and the next step pays a page fault for every 4 KB of them.
extern "C" void keep_freed_memory() {
#ifdef __GLIBC__
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
#endif
}
