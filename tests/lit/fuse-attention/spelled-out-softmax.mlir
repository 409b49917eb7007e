// RUN: attnc-opt %s --fuse-attention | FileCheck %s %{no-other-passes}
// The maximum cancels, and the sum streams with the output: one pass, not three.

// CHECK: attn.attention softmax %q, %k, %v
// CHECK: score {
// CHECK-NEXT: ^bb0(%[[S:[^:]+]]: f32
// CHECK-NEXT: attn.yield %[[S]]

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16, %v: [B, H, N, 64] f16) {
  %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %max = attn.max %s : [B, H, M, N] f32
  %e = attn.map %s, %max : [B, H, M, N] f32, [B, H, M, 1] f32 -> f32 {
  ^bb0(%x: f32, %y: f32):
    %shifted = arith.subf %x, %y : f32
    %r = math.exp %shifted : f32
    attn.yield %r : f32
  }
  %sum = attn.sum %e : [B, H, M, N] f32
  %p = attn.map %e, %sum : [B, H, M, N] f32, [B, H, M, 1] f32 -> f32 {
  ^bb0(%x: f32, %y: f32):
    %r = arith.divf %x, %y : f32
    attn.yield %r : f32
  }
  %o = attn.matmul %p, %v : [B, H, M, N] f32, [B, H, N, 64] f16
  attn.return %o : [B, H, M, 64] f32
}
