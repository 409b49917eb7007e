// RUN: attnc-opt %s --fuse-attention %{verify}
// Work on rows needs rank 4 and a bounded width.

attn.graph @g(%table: [B, H, M] f32) {
  // expected-error @below {{a reduction needs a [batch, heads, rows, columns] tensor}}
  %t = attn.softmax %table : [B, H, M] f32
  attn.return %t : [B, H, M] f32
}

// -----

attn.graph @g(%wide: [B, H, M, 2048] f32) {
  // expected-error @below {{work on whole rows takes up to 1,024 columns}}
  %t = attn.cast %wide : [B, H, M, 2048] f32 to f16
  attn.return %t : [B, H, M, 2048] f16
}
