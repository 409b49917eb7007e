// RUN: attnc-opt %s --fuse-attention | FileCheck %s %{no-other-passes}
// A scale on the queries moves to the scores, and costs no pass.

// CHECK: attn.attention softmax %q, %k, %v
// CHECK: score {
// CHECK-NEXT: ^bb0(%[[S:[^:]+]]: f32
// CHECK-NEXT: arith.mulf %[[S]], %f

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16, %v: [B, H, N, 64] f16, %f: f32) {
  %scaled = attn.map %q : [B, H, M, 64] f16 -> f16 {
  ^bb0(%x: f32):
    %r = arith.mulf %x, %f : f32
    attn.yield %r : f32
  }
  %s = attn.matmul %scaled, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %p = attn.softmax %s : [B, H, M, N] f32
  %o = attn.matmul %p, %v : [B, H, M, N] f32, [B, H, N, 64] f16
  attn.return %o : [B, H, M, 64] f32
}
