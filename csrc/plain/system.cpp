// What Python cannot ask of the processor itself.
extern "C" int is_amd_processor() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd") != 0;
#else
  return 0;
#endif
}
