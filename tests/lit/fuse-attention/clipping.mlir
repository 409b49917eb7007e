// RUN: attnc-opt %s --fuse-attention | FileCheck %s %{no-other-passes}
// Clipping needs each row's final sum, so a pass without values finds it first.

// CHECK: %[[LSE:.+]] = attn.attention softmax %q, %k : {{.+}} -> [B, H, M] f32
// CHECK: attn.attention sum %q, %k, %v
// CHECK: attn.lookup %[[LSE]]
// CHECK: math.exp
// CHECK: arith.minnumf

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16, %v: [B, H, N, 64] f16, %f: f32) {
  %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %p = attn.softmax %s : [B, H, M, N] f32
  %clipped = attn.map %p : [B, H, M, N] f32 -> f32 {
  ^bb0(%x: f32):
    %r = arith.minnumf %x, %f : f32
    attn.yield %r : f32
  }
  %o = attn.matmul %clipped, %v : [B, H, M, N] f32, [B, H, N, 64] f16
  attn.return %o : [B, H, M, 64] f32
}
