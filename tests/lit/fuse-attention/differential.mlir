// RUN: attnc-opt %s --fuse-attention | FileCheck %s %{no-other-passes}
// A difference of softmaxes is two passes, combined in the second's epilogue.

// CHECK: %[[FIRST:.+]] = attn.attention softmax %q, %k, %v
// CHECK: %[[SECOND:.+]] = attn.attention softmax %q2, %k2, %v
// CHECK: epilogue {
// CHECK: attn.lookup %[[FIRST]]
// CHECK: arith.subf
// CHECK: attn.return %[[SECOND]]

attn.graph @g(
    %q: [B, H, M, 64] f16,
    %k: [B, H, N, 64] f16,
    %v: [B, H, N, 64] f16,
    %q2: [B, H, M, 64] f16,
    %k2: [B, H, N, 64] f16,
    %f: f32) {
  %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %p = attn.softmax %s : [B, H, M, N] f32
  %s2 = attn.matmul %q2, %k2 transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %p2 = attn.softmax %s2 : [B, H, M, N] f32
  %difference = attn.map %p, %p2 : [B, H, M, N] f32, [B, H, M, N] f32 -> f32 {
  ^bb0(%x: f32, %y: f32):
    %scaled = arith.mulf %y, %f : f32
    %r = arith.subf %x, %scaled : f32
    attn.yield %r : f32
  }
  %o = attn.matmul %difference, %v : [B, H, M, N] f32, [B, H, N, 64] f16
  attn.return %o : [B, H, M, 64] f32
}
