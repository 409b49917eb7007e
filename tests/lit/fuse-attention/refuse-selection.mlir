// RUN: attnc-opt %s --fuse-attention %{verify}
// A top-k is only returned, and a sum over heads only goes on to one.

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16) {
  %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  // expected-error @below {{can only be returned}}
  %values, %indices = attn.top_k %s count 8 : [B, H, M, N] f32
  %sum = attn.sum %values : [B, H, M, 8] f32
  attn.return %sum : [B, H, M, 1] f32
}

// -----

attn.graph @g(%q: [B, 4, M, 64] f16, %k: [B, 4, N, 64] f16) {
  // expected-error @below {{must share their keys}}
  %s = attn.matmul %q, %k transpose_b : [B, 4, M, 64] f16, [B, 4, N, 64] f16
  %total = attn.sum_heads %s by 4 : [B, 4, M, N] f32
  %values, %indices = attn.top_k %total count 8 : [B, 1, M, N] f32
  attn.return %indices : [B, 1, M, 8] i32
}

// -----

attn.graph @g(%q: [B, 4, M, 64] f16, %k: [B, 1, N, 64] f16) {
  %shared = attn.repeat_heads %k by 4 : [B, 1, N, 64] f16
  %s = attn.matmul %q, %shared transpose_b : [B, 4, M, 64] f16, [B, 4, N, 64] f16
  %total = attn.sum_heads %s by 4 : [B, 4, M, N] f32
  // expected-error @below {{attn.top_k}}
  %lse = attn.logsumexp %total : [B, 1, M, N] f32
  attn.return %lse : [B, 1, M] f32
}
