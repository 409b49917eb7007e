// RUN: attnc-opt %s --fuse-attention | FileCheck %s %{no-other-passes}
// A sigmoid makes a zero of minus infinity, so its mask splits off too.

// CHECK: attn.attention sum %q, %k, %v
// CHECK-NOT: arith.select
// CHECK: math.exp
// CHECK-NOT: arith.select
// CHECK: mask {
// CHECK-NEXT: ^bb0({{.+}}, %[[I:[^:]+]]: i32, %[[J:[^:]+]]: i32):
// CHECK-NEXT: %[[VISIBLE:.+]] = arith.cmpi sle, %[[J]], %[[I]]
// CHECK-NEXT: attn.yield %[[VISIBLE]]

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16, %v: [B, H, N, 64] f16) {
  %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
  %masked = attn.mask %s : [B, H, M, N] f32 {
  ^bb0(%b: i32, %h: i32, %i: i32, %j: i32):
    %visible = arith.cmpi sle, %j, %i : i32
    attn.yield %visible : i1
  }
  %p = attn.map %masked : [B, H, M, N] f32 -> f32 {
  ^bb0(%x: f32):
    %one = arith.constant 1.0 : f32
    %negated = arith.negf %x : f32
    %e = math.exp %negated : f32
    %total = arith.addf %e, %one : f32
    %r = arith.divf %one, %total : f32
    attn.yield %r : f32
  }
  %o = attn.matmul %p, %v : [B, H, M, N] f32, [B, H, N, 64] f16
  attn.return %o : [B, H, M, 64] f32
}
