// RUN: attnc-opt %s | attnc-opt | FileCheck %s
// RUN: attnc-opt %s --mlir-print-op-generic | attnc-opt | FileCheck %s
// Repeats, slices, concatenations and casts, with the types that they infer.

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16) {
  // CHECK: attn.repeat_heads %{{.+}} by 4 : [B, H, N, 64] f16
  %keys = attn.repeat_heads %k by 4 : [B, H, N, 64] f16
  // CHECK: attn.slice %{{.+}} from 0 count 32 : [B, H, M, 64] f16
  %low = attn.slice %q from 0 count 32 : [B, H, M, 64] f16
  // CHECK: attn.slice %{{.+}} from 1 count 32 step 2 : [B, H, M, 64] f16
  %odd = attn.slice %q from 1 count 32 step 2 : [B, H, M, 64] f16
  // CHECK: attn.concat %{{.+}}, %{{.+}} interleaved : [B, H, M, 32] f16, [B, H, M, 32] f16
  %mixed = attn.concat %low, %odd interleaved : [B, H, M, 32] f16, [B, H, M, 32] f16
  // CHECK: attn.cast %{{.+}} : [B, H, M, 64] f16 to f32
  %wide = attn.cast %mixed : [B, H, M, 64] f16 to f32
  // CHECK: attn.return %{{.+}}, %{{.+}} : [B, 4*H, N, 64] f16, [B, H, M, 64] f32
  attn.return %keys, %wide : [B, 4*H, N, 64] f16, [B, H, M, 64] f32
}
