// RUN: attnc-opt %s --fuse-attention | FileCheck %s %{no-other-passes}
// Two products and a softmax are one pass, which also gives the log-sum-exp.

// CHECK: %[[R:.+]]:2 = attn.attention softmax %q, %k, %v
// CHECK-SAME: -> [B, H, M, 64] f32, [B, H, M] f32
// CHECK: attn.return %[[R]]#0, %[[R]]#1

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16, %v: [B, H, N, 64] f16) {
  %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %p = attn.softmax %s : [B, H, M, N] f32
  %o = attn.matmul %p, %v : [B, H, M, N] f32, [B, H, N, 64] f16
  %lse = attn.logsumexp %s : [B, H, M, N] f32
  attn.return %o, %lse : [B, H, M, 64] f32, [B, H, M] f32
}
