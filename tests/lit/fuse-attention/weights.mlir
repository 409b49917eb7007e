// RUN: attnc-opt %s --fuse-attention | FileCheck %s %{no-other-passes}
// A factor on the probabilities stays out of their sum, in the same pass.

// CHECK: attn.attention softmax %q, %k, %v
// CHECK: score {
// CHECK-NEXT: ^bb0(%[[S:[^:]+]]: f32
// CHECK-NEXT: attn.yield %[[S]]
// CHECK: weight {
// CHECK: attn.lookup %keep
// CHECK: epilogue {

attn.graph @g(
    %q: [B, H, M, 64] f16,
    %k: [B, H, N, 64] f16,
    %v: [B, H, N, 64] f16,
    %keep: [B, H, M, N] f32) {
  %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %p = attn.softmax %s : [B, H, M, N] f32
  %kept = attn.map %p, %keep : [B, H, M, N] f32, [B, H, M, N] f32 -> f32 {
  ^bb0(%x: f32, %y: f32):
    %r = arith.mulf %x, %y : f32
    attn.yield %r : f32
  }
  %o = attn.matmul %kept, %v : [B, H, M, N] f32, [B, H, N, 64] f16
  attn.return %o : [B, H, M, 64] f32
}
