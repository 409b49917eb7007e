// RUN: attnc-opt %s %{verify}
// Every symbol comes from an input's type.

// expected-error @below {{has a hint for "N", which no input's type uses}}
attn.graph @g(%q: [B, H, M, 64] f16) hints {N = 8} {
  attn.return %q : [B, H, M, 64] f16
}

// -----

// expected-error @below {{needs a whole number from 0 to 2147483647 as the hint for "M"}}
attn.graph @g(%q: [B, H, M, 64] f16) hints {M = -1} {
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16) {
  // expected-error @below {{names "N", which no input's type uses}}
  %n = attn.dim "N"
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %f: f32) {
  // expected-error @below {{uses the symbol "N", which no input has}}
  %t = attn.map -> [N] f32 {
    attn.yield %f : f32
  }
  attn.return %q : [B, H, M, 64] f16
}
