// RUN: attnc-opt %s --fuse-attention %{verify}
// Scores that one product doesn't give in place are refused at their reduction.

attn.graph @g(%sc: [B, H, M, N] f32) {
  // expected-error @below {{this must work on scores}}
  %lse = attn.logsumexp %sc : [B, H, M, N] f32
  attn.return %lse : [B, H, M] f32
}

// -----

attn.graph @g(
    %q: [B, H, M, 64] f16,
    %k: [B, H, N, 64] f16,
    %q2: [B, H, M, 64] f16,
    %k2: [B, H, N, 64] f16) {
  %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %s2 = attn.matmul %q2, %k2 transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %t = attn.map %s, %s2 : [B, H, M, N] f32, [B, H, M, N] f32 -> f32 {
  ^bb0(%x: f32, %y: f32):
    %r = arith.addf %x, %y : f32
    attn.yield %r : f32
  }
  // expected-error @below {{one row of scores comes from two products of queries and keys}}
  %lse = attn.logsumexp %t : [B, H, M, N] f32
  attn.return %lse : [B, H, M] f32
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16) {
  %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %transposed = attn.map -> [B, H, M, N] f32 {
    %b = attn.index 0
    %h = attn.index 1
    %i = attn.index 2
    %j = attn.index 3
    %x = attn.lookup %s[%b, %h, %j, %i] : [B, H, M, N] f32
    attn.yield %x : f32
  }
  // expected-error @below {{it moves scores between rows, keys or heads}}
  %lse = attn.logsumexp %transposed : [B, H, M, N] f32
  attn.return %lse : [B, H, M] f32
}
