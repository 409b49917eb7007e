/* What code that was compiled for a later glibc, such as Debian's MLIR, takes from it and 2.28
 * lacks. Only portable binaries have these; see cmake/Portable.cmake. */

#include <stdint.h>
#include <sys/random.h>

#pragma GCC visibility push(hidden)

/* 2.32. Zero means that there may be other threads, which is always safe to say. */
char __libc_single_threaded = 0;

/* 2.36. LLVM names temporary files with it, and tries again when a name is taken. */
uint32_t arc4random(void) {
  static _Atomic uint32_t calls;
  uint32_t value = 0;
  return getrandom(&value, sizeof value, 0) == sizeof value ? value : ++calls;
}

#pragma GCC visibility pop
