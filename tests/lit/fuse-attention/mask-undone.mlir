// RUN: attnc-opt %s --fuse-attention | FileCheck %s %{no-other-passes}
// A tanh makes -1 of minus infinity, so the hidden scores count, and nothing may be skipped.

// CHECK: %[[TRUE:.+]] = arith.constant true
// CHECK: attn.attention softmax
// CHECK: arith.select
// CHECK: math.tanh
// CHECK: mask {
// CHECK-NEXT: ^bb0
// CHECK-NEXT: attn.yield %[[TRUE]]

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16, %v: [B, H, N, 64] f16) {
  %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %masked = attn.mask %s : [B, H, M, N] f32 {
  ^bb0(%b: i32, %h: i32, %i: i32, %j: i32):
    %visible = arith.cmpi sle, %j, %i : i32
    attn.yield %visible : i1
  }
  %t = attn.map %masked : [B, H, M, N] f32 -> f32 {
  ^bb0(%x: f32):
    %r = math.tanh %x : f32
    attn.yield %r : f32
  }
  %p = attn.softmax %t : [B, H, M, N] f32
  %o = attn.matmul %p, %v : [B, H, M, N] f32, [B, H, N, 64] f16
  attn.return %o : [B, H, M, 64] f32
}
