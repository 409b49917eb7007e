// RUN: attnc-opt %s --canonicalize | FileCheck %s
// A repeat by 1 and a cast to the same type go.

// CHECK: attn.graph
// CHECK-NOT: attn.{{repeat_heads|cast}}
// CHECK: attn.return %q

attn.graph @g(%q: [B, H, M, 64] f16) {
  %once = attn.repeat_heads %q by 1 : [B, H, M, 64] f16
  %same = attn.cast %once : [B, H, M, 64] f16 to f16
  attn.return %same : [B, H, M, 64] f16
}
