// RUN: attnc-opt %s | attnc-opt | FileCheck %s
// RUN: attnc-opt %s --mlir-print-op-generic | attnc-opt | FileCheck %s
// A graph keeps its inputs' names and traits, its outputs' names and its hints.

// CHECK-LABEL: attn.graph @"two words"(
// CHECK-NEXT: %query: [B, 4*H, M, 128] bf16,
// CHECK-NEXT: %scale: f32 {default = 1.250000e-01, positive},
// CHECK-NEXT: %window: i32 {default = -1})
// CHECK-NEXT: -> (same) hints {B = 1, M = 4096} {
attn.graph @"two words"(%query: [B, 4*H, M, 128] bf16, %scale: f32 {positive, default = 0.125},
    %window: i32 {default = -1}) -> (same) hints {M = 4096, B = 1} {
  attn.return %query : [B, 4*H, M, 128] bf16
}

// CHECK-LABEL: attn.graph @conditional(
// CHECK: -> (out) deterministic
// CHECK-NEXT: requires ["N % 16 == 0", "%width < N"] {
attn.graph @conditional(%a: [N] f32, %width: i32) deterministic
    requires ["N % 16 == 0", "%width < N"] {
  attn.return %a : [N] f32
}

// CHECK-LABEL: attn.graph @unnamed(
// CHECK: -> (out, out1) {
attn.graph @unnamed(%a: [N] f32, %b: [N] i1) {
  attn.return %a, %b : [N] f32, [N] i1
}
