// RUN: attnc-opt %s %{verify}
// The operands of a product agree in batch, heads and contraction.

attn.graph @g(%q: [B, H, M, 64] f16, %ids: [B, N] i32) {
  // expected-error @below {{needs [batch, heads, rows, columns] tensors of floats}}
  %s = attn.matmul %q, %ids : [B, H, M, 64] f16, [B, N] i32
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %t: [1, H, N, 64] f16) {
  // expected-error @below {{have different batches, B and 1}}
  %s = attn.matmul %q, %t transpose_b : [B, H, M, 64] f16, [1, H, N, 64] f16
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %t: [B, 2*H, N, 64] f16) {
  // expected-error @below {{have H and 2*H heads; share heads with attn.repeat_heads}}
  %s = attn.matmul %q, %t transpose_b : [B, H, M, 64] f16, [B, 2*H, N, 64] f16
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16) {
  // expected-error @below {{contracts 64 with N; check the sizes and `transpose_b`}}
  %s = attn.matmul %q, %k : [B, H, M, 64] f16, [B, H, N, 64] f16
  attn.return %q : [B, H, M, 64] f16
}
