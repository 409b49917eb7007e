// RUN: attnc-opt %s --fuse-attention %{verify}
// Operands that tensor cores can't take are refused where they are made.

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16) {
  // expected-error @below {{must be all f16 or all bf16}}
  %other = attn.cast %k : [B, H, N, 64] f16 to bf16
  %s = attn.matmul %q, %other transpose_b : [B, H, M, 64] f16, [B, H, N, 64] bf16
  %lse = attn.logsumexp %s : [B, H, M, N] f32
  attn.return %lse : [B, H, M] f32
}

// -----

// expected-error @below {{a head size must be a number up to 512, not D}}
attn.graph @g(%q: [B, H, M, D] f16, %k: [B, H, N, D] f16) {
  %s = attn.matmul %q, %k transpose_b : [B, H, M, D] f16, [B, H, N, D] f16
  %lse = attn.logsumexp %s : [B, H, M, N] f32
  attn.return %lse : [B, H, M] f32
}
