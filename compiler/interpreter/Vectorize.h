// Picks the widest instructions that this CPU has, at run time.
#pragma once

namespace attnc::interpreter {

#ifdef __x86_64__
template <typename Body> [[gnu::target("avx2,fma"), gnu::flatten]] void runWithAvx2(Body body) {
  body();
}
#endif

/// Runs `body`, which is compiled once for each instruction set, along with what is inlined into
/// it.
template <typename Body> void vectorized(Body body) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return runWithAvx2(body);
#endif
  body();
}

} // namespace attnc::interpreter
