// RUN: attnc-opt %s %{verify}
// A fused attention's results and regions follow from its operands.

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16) {
  // expected-error @below {{gives its output, its statistic, or both}}
  %t:2 = attn.attention max %q, %k
      : [B, H, M, 64] f16, [B, H, N, 64] f16 -> [B, H, M] f32, [B, H, M] f32
      score { ^bb0: } mask { ^bb0: } weight { ^bb0: } epilogue { ^bb0: }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16) {
  // expected-error @below {{must give one f32 for each query as its statistic}}
  %t = attn.attention max %q, %k
      : [B, H, M, 64] f16, [B, H, N, 64] f16 -> [B, H, N] f32
      score { ^bb0: } mask { ^bb0: } weight { ^bb0: } epilogue { ^bb0: }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16) {
  // expected-error @below {{must give a row of floats for each query, as wide as a value}}
  %t = attn.attention sum %q, %k, %k
      : [B, H, M, 64] f16, [B, H, N, 64] f16, [B, H, N, 64] f16 -> [B, H, N, 64] f16
      score { ^bb0: } mask { ^bb0: } weight { ^bb0: } epilogue { ^bb0: }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16) {
  // expected-error @below {{needs its score to take}}
  %t = attn.attention max %q, %k
      : [B, H, M, 64] f16, [B, H, N, 64] f16 -> [B, H, M] f32
      score { ^bb0: } mask { ^bb0: } weight { ^bb0: } epilogue { ^bb0: }
  attn.return %q : [B, H, M, 64] f16
}
