// RUN: attnc-opt %s --fuse-attention | FileCheck %s %{no-other-passes}
// A graph with no attention is a row kernel.

// CHECK: attn.rows [] : [B, H, M, 64] bf16

attn.graph @g(%q: [B, H, M, 64] f16) {
  %t = attn.cast %q : [B, H, M, 64] f16 to bf16
  attn.return %t : [B, H, M, 64] bf16
}
