// RUN: attnc-opt %s | attnc-opt | FileCheck %s
// RUN: attnc-opt %s --mlir-print-op-generic | attnc-opt | FileCheck %s
// Maps and masks, and the ops that stand in their regions.

attn.graph @g(%sc: [B, H, M, N] f32, %ids: [B, N] i32, %n: i32) {
  // CHECK: attn.map -> [1, 1, 1, N] i32 {
  %bias = attn.map -> [1, 1, 1, N] i32 {
    // CHECK: attn.index 3
    %j = attn.index 3
    // CHECK: attn.dim "N"
    %keys = attn.dim "N"
    // CHECK: attn.remainder %{{.+}}, %{{.+}} : i32
    %r = attn.remainder %j, %keys : i32
    // CHECK: attn.lookup %ids[%n, %{{.+}}] : [B, N] i32
    %id = attn.lookup %ids[%n, %r] : [B, N] i32
    attn.yield %id : i32
  }
  // CHECK: attn.map %{{.+}}, %{{.+}} : [1, 1, 1, N] i32, [B, H, M, N] f32 -> f32 {
  %t = attn.map %bias, %sc : [1, 1, 1, N] i32, [B, H, M, N] f32 -> f32 {
  ^bb0(%id: i32, %x: f32):
    attn.yield %x : f32
  }
  // CHECK: attn.mask %{{.+}} : [B, H, M, N] f32 {
  %masked = attn.mask %t : [B, H, M, N] f32 {
  ^bb0(%b: i32, %h: i32, %i: i32, %j: i32):
    %visible = arith.cmpi sle, %j, %i : i32
    attn.yield %visible : i1
  }
  attn.return %masked : [B, H, M, N] f32
}
