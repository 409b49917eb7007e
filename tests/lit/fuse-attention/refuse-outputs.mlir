// RUN: attnc-opt %s --fuse-attention %{verify}
// Outputs that no kernel gives are refused where they are made.

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16) {
  %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  // expected-error @below {{can't fuse this: it needs the whole score matrix in memory}}
  %p = attn.softmax %s : [B, H, M, N] f32
  attn.return %p : [B, H, M, N] f32
}

// -----

attn.graph @g(%table: [M, N] f32) {
  // expected-error @below {{an output is floats of rank 4, or one f32 for each query}}
  %t = attn.sum %table : [M, N] f32
  attn.return %t : [M, 1] f32
}
