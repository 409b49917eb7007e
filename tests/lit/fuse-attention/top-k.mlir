// RUN: attnc-opt %s --fuse-attention | FileCheck %s %{no-other-passes}
// A first pass finds each row's threshold.

// CHECK: %[[KTH:.+]] = attn.selection %q, %k rank %n
// CHECK: attn.attention softmax %q, %k, %v
// CHECK: attn.lookup %[[KTH]]
// CHECK: arith.cmpf olt

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16, %v: [B, H, N, 64] f16, %n: i32) {
  %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %kth = attn.kth_largest %s, %n : [B, H, M, N] f32
  %top = attn.map %s, %kth : [B, H, M, N] f32, [B, H, M, 1] f32 -> f32 {
  ^bb0(%x: f32, %y: f32):
    %hidden = arith.constant 0xFF800000 : f32
    %below = arith.cmpf olt, %x, %y : f32
    %r = arith.select %below, %hidden, %x : f32
    attn.yield %r : f32
  }
  %p = attn.softmax %top : [B, H, M, N] f32
  %o = attn.matmul %p, %v : [B, H, M, N] f32, [B, H, N, 64] f16
  attn.return %o : [B, H, M, 64] f32
}
