// RUN: attnc-opt %s %{verify}
// Softmax, reductions, masks and casts work on floats.

attn.graph @g(%q: [B, H, M, 64] f16, %ids: [B, N] i32) {
  // expected-error @below {{attn.softmax needs floats}}
  %t = attn.softmax %ids : [B, N] i32
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %ids: [B, N] i32) {
  // expected-error @below {{a reduction needs floats, with at least two axes}}
  %t = attn.sum %ids : [B, N] i32
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %t: [N] f32) {
  // expected-error @below {{a reduction needs floats, with at least two axes}}
  %m = attn.max %t : [N] f32
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16) {
  // expected-error @below {{converts among f16, bf16 and f32}}
  %t = attn.cast %q : [B, H, M, 64] f16 to i32
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %ids: [B, N] i32, %n: i32) {
  // expected-error @below {{needs [batch, heads, queries, keys] scores of a float type}}
  %t = attn.mask %ids : [B, N] i32 {
    attn.yield %n : i32
  }
  attn.return %q : [B, H, M, 64] f16
}
