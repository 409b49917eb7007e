// RUN: attnc-opt %s | attnc-opt | FileCheck %s
// RUN: attnc-opt %s --mlir-print-op-generic | attnc-opt | FileCheck %s
// Scatters, dequantizations and gathers, with the types that they infer.

// CHECK: -> (out) batch_invariant {
attn.graph @g(%new: [B, H, M, 48] f32, %pool: [P, H, 16, 48] ui8, %scales: [P, H, 16, 2] f16,
              %bytes: [P, H, 16, 64] f8E4M3FN) -> (out) batch_invariant {
  // CHECK: attn.scatter %{{.+}} into %{{.+}} : [B, H, M, 48] f32 -> [P, H, 16, 48] ui8 {
  %codes = attn.scatter %new into %pool : [B, H, M, 48] f32 -> [P, H, 16, 48] ui8 {
  ^bb0(%b: i32, %h: i32, %i: i32):
    attn.place %b, %h, %i
  }
  // CHECK: attn.dequantize %{{.+}} : [P, H, 16, 64] f8E4M3FN to f16
  %plain = attn.dequantize %bytes : [P, H, 16, 64] f8E4M3FN to f16
  // CHECK: attn.dequantize {{.+}} bits 6 : [P, H, 16, 48] ui8, [P, H, 16, 2] f16 to bf16
  %cache = attn.dequantize %codes, %scales bits 6 : [P, H, 16, 48] ui8, [P, H, 16, 2] f16 to bf16
  // CHECK: attn.gather %{{.+}} : [P, H, 16, 64] bf16 -> [B, H, M, 64] bf16 {
  %keys = attn.gather %cache : [P, H, 16, 64] bf16 -> [B, H, M, 64] bf16 {
  ^bb0(%b: i32, %h: i32, %j: i32):
    attn.place %j, %h, %b
  }
  // CHECK: attn.scatter %{{[^ ]+}} : [B, H, M, 64] bf16 -> [1, H, M, 64] f16 {
  %out = attn.scatter %keys : [B, H, M, 64] bf16 -> [1, H, M, 64] f16 {
  ^bb0(%b: i32, %h: i32, %i: i32):
    // CHECK: attn.place %[[B:.+]], %{{.+}}, %{{.+}} of %[[B]]
    attn.place %b, %h, %i of %b
  }
  attn.return %out : [1, H, M, 64] f16
}
