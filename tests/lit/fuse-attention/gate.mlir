// RUN: attnc-opt %s --fuse-attention | FileCheck %s %{no-other-passes}
// A gate on the output is part of the epilogue.

// CHECK: attn.attention softmax %q, %k, %v
// CHECK: epilogue {
// CHECK: attn.lookup %gate
// CHECK: arith.mulf

attn.graph @g(
    %q: [B, H, M, 64] f16,
    %k: [B, H, N, 64] f16,
    %v: [B, H, N, 64] f16,
    %gate: [B, H, M, 64] f16) {
  %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %p = attn.softmax %s : [B, H, M, N] f32
  %o = attn.matmul %p, %v : [B, H, M, N] f32, [B, H, N, 64] f16
  %gated = attn.map %o, %gate : [B, H, M, 64] f32, [B, H, M, 64] f16 -> f16 {
  ^bb0(%x: f32, %y: f32):
    %r = arith.mulf %x, %y : f32
    attn.yield %r : f32
  }
  attn.return %gated : [B, H, M, 64] f16
}
