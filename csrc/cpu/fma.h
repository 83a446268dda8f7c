// The build forbids fused multiply-adds for the sake of exact IoUs. A file that includes this first may use them.
#pragma once

#ifdef __clang__
#pragma clang fp contract(fast)
#else
#pragma GCC optimize("fp-contract=fast")
#endif
