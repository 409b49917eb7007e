// RUN: attnc-opt %s --fuse-attention %{verify}
// Fused ops and a graph's ops don't mix.

attn.graph @g(%k: [B, H, N, 64] f16, %f: f32, %q: [B, H, M, 64] f16) {
  // expected-error @below {{this op is of a later stage}}
  %rows = attn.rows [] : [B, H, M, 64] f16 {
  ^bb0(%b: i32, %h: i32, %i: i32, %j: i32):
    attn.yield %f : f32
  }
  %s = attn.matmul %rows, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %lse = attn.logsumexp %s : [B, H, M, N] f32
  attn.return %lse : [B, H, M] f32
}
