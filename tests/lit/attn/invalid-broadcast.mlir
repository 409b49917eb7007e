// RUN: attnc-opt %s %{verify}
// A map's inputs broadcast to its result.

attn.graph @g(%q: [B, H, M, 64] f16) {
  // expected-error @below {{needs an input, or a whole type after its arrow}}
  %t = attn.map -> f32 {}
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %ids: [B, N] i32) {
  // expected-error @below {{needs inputs of one rank}}
  %t = attn.map %q, %ids : [B, H, M, 64] f16, [B, N] i32 -> f32 {}
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16) {
  // expected-error @below {{can't broadcast M with N}}
  %t = attn.map %q, %k : [B, H, M, 64] f16, [B, H, N, 64] f16 -> f32 {}
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16) {
  // expected-error @below {{has an input that doesn't broadcast to its result}}
  %t = attn.map %q : [B, H, M, 64] f16 -> [B, H, M, 1] f32 {
  ^bb0(%x: f32):
    attn.yield %x : f32
  }
  attn.return %q : [B, H, M, 64] f16
}
