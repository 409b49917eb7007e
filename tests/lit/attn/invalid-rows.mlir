// RUN: attnc-opt %s %{verify}
// Fused work on rows has a bounded width, and a region for each reduction.

attn.graph @g(%q: [B, H, M, 64] f16, %f: f32) {
  // expected-error @below {{rows have at most 1024 columns}}
  %t = attn.rows [] : [B, H, M, 2048] f16 {
  ^bb0(%b: i32, %h: i32, %i: i32, %j: i32):
    attn.yield %f : f32
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %f: f32) {
  // expected-error @below {{needs a region for each reduction, and one for its result}}
  %t = attn.rows [64] : [B, H, M, 64] f16 {
  ^bb0(%b: i32, %h: i32, %i: i32, %j: i32):
    attn.yield %f : f32
  }
  attn.return %q : [B, H, M, 64] f16
}
