// An integer that isn't negative, as the code that works it out. With it, one rule serves both the
// model of time, on numbers, and a launch.
#pragma once

#include "compiler/support/Builder.h"

namespace attnc {

struct IntCode {
  Builder* b;
  Value value;

  [[nodiscard]] IntCode with(Value other) const { return {b, other}; }
  IntCode operator+(IntCode y) const { return with(b->add(value, y.value)); }
  IntCode operator-(IntCode y) const { return with(b->sub(value, y.value)); }
  IntCode operator*(IntCode y) const { return with(b->mul(value, y.value)); }
  IntCode operator/(IntCode y) const { return with(b->div(value, y.value)); }
  IntCode operator+(int y) const { return *this + with(b->i32(y)); }
  IntCode operator*(int y) const { return *this * with(b->i32(y)); }
  IntCode operator/(int y) const { return *this / with(b->i32(y)); }
  friend IntCode min(IntCode x, IntCode y) { return x.with(x.b->min(x.value, y.value)); }
  friend IntCode max(IntCode x, IntCode y) { return x.with(x.b->max(x.value, y.value)); }
};

} // namespace attnc
