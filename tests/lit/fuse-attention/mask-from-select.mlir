// RUN: attnc-opt %s --fuse-attention | FileCheck %s %{no-other-passes}
// A select that leads to minus infinity is a mask, even with arithmetic after it.

// CHECK: attn.attention softmax
// CHECK-NOT: arith.select
// CHECK: mask {
// CHECK-NEXT: ^bb0({{.+}}, %[[I:[^:]+]]: i32, %[[J:[^:]+]]: i32):
// CHECK-NEXT: %[[VISIBLE:.+]] = arith.cmpi sle, %[[J]], %[[I]]
// CHECK-NEXT: attn.yield %[[VISIBLE]]

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16, %v: [B, H, N, 64] f16, %f: f32) {
  %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %t = attn.map %s : [B, H, M, N] f32 -> f32 {
  ^bb0(%x: f32):
    %hidden = arith.constant 0xFF800000 : f32
    %i = attn.index 2
    %j = attn.index 3
    %visible = arith.cmpi sle, %j, %i : i32
    %kept = arith.select %visible, %x, %hidden : f32
    %r = arith.addf %kept, %f : f32
    attn.yield %r : f32
  }
  %p = attn.softmax %t : [B, H, M, N] f32
  %o = attn.matmul %p, %v : [B, H, M, N] f32, [B, H, N, 64] f16
  attn.return %o : [B, H, M, 64] f32
}
