// RUN: attnc-opt %s %{verify}
// A fused attention's operands fit each other and its reduction.

attn.graph @g(%q: [B, H, M, 64] f16, %ids: [B, N] i32) {
  // expected-error @below {{needs [batch, heads, rows, columns] operands}}
  %t = attn.attention max %q, %ids
      : [B, H, M, 64] f16, [B, N] i32 -> [B, H, M] f32
      score { ^bb0: } mask { ^bb0: } weight { ^bb0: } epilogue { ^bb0: }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, 3*H, M, 64] f16, %k2: [B, 2*H, N, 64] f16) {
  // expected-error @below {{key and value heads that divide the query's}}
  %t = attn.attention max %q, %k2
      : [B, 3*H, M, 64] f16, [B, 2*H, N, 64] f16 -> [B, 3*H, M] f32
      score { ^bb0: } mask { ^bb0: } weight { ^bb0: } epilogue { ^bb0: }
  attn.return %q : [B, 3*H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16) {
  // expected-error @below {{a value for each key}}
  %t = attn.attention sum %q, %k, %q
      : [B, H, M, 64] f16, [B, H, N, 64] f16, [B, H, M, 64] f16 -> [B, H, M, 64] f16
      score { ^bb0: } mask { ^bb0: } weight { ^bb0: } epilogue { ^bb0: }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16) {
  // expected-error @below {{a value only for `softmax` and `sum`}}
  %t = attn.attention max %q, %k, %k
      : [B, H, M, 64] f16, [B, H, N, 64] f16, [B, H, N, 64] f16 -> [B, H, M] f32
      score { ^bb0: } mask { ^bb0: } weight { ^bb0: } epilogue { ^bb0: }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16) {
  // expected-error @below {{a row for each query and for each key}}
  %t = attn.attention sum gradient %q, %k
      : [B, H, M, 64] f16, [B, H, N, 64] f16 -> [B, H, M] f32
      dp %k, %q : [B, H, N, 64] f16, [B, H, M, 64] f16
      score { ^bb0: } mask { ^bb0: } weight { ^bb0: } epilogue { ^bb0: }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16) {
  // expected-error @below {{only for a gradient}}
  %t = attn.attention max %q, %k : [B, H, M, 64] f16, [B, H, N, 64] f16 -> [B, H, M] f32
      dp %q, %k : [B, H, M, 64] f16, [B, H, N, 64] f16
      score { ^bb0: } mask { ^bb0: } weight { ^bb0: } epilogue { ^bb0: }
  attn.return %q : [B, H, M, 64] f16
}
