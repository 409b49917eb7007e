// RUN: attnc-opt %s --canonicalize | FileCheck %s
// A cast skips a widening before it, but not a rounding.

// CHECK-LABEL: @widened
// CHECK: attn.cast %q : [B, H, M, 64] f16 to bf16
// CHECK-NEXT: attn.return
// CHECK-LABEL: @rounded
// CHECK: %[[HALF:.+]] = attn.cast %sc : [B, H, M, N] f32 to f16
// CHECK-NEXT: attn.cast %[[HALF]]

attn.graph @widened(%q: [B, H, M, 64] f16) {
  %wide = attn.cast %q : [B, H, M, 64] f16 to f32
  %out = attn.cast %wide : [B, H, M, 64] f32 to bf16
  attn.return %out : [B, H, M, 64] bf16
}

attn.graph @rounded(%sc: [B, H, M, N] f32) {
  %half = attn.cast %sc : [B, H, M, N] f32 to f16
  %out = attn.cast %half : [B, H, M, N] f16 to f32
  attn.return %out : [B, H, M, N] f32
}
