// RUN: attnc-opt %s %{verify}
// Repeats, slices and concatenations stay inside their tensors.

attn.graph @g(%q: [B, H, M, 64] f16, %ids: [B, N] i32) {
  // expected-error @below {{needs a [batch, heads, rows, columns] tensor}}
  %t = attn.repeat_heads %ids by 2 : [B, N] i32
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16) {
  // expected-error @below {{repeats 1 to 4096 times}}
  %t = attn.repeat_heads %q by 0 : [B, H, M, 64] f16
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %sc: [B, H, M, N] f32) {
  // expected-error @below {{needs a last axis of a fixed size}}
  %t = attn.slice %sc from 0 count 8 : [B, H, M, N] f32
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16) {
  // expected-error @below {{must take at least one of the 64 columns, in rising order, and none outside them}}
  %t = attn.slice %q from 2 count 32 step 2 : [B, H, M, 64] f16
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16) {
  // expected-error @below {{needs tensors that differ only in a fixed width}}
  %t = attn.concat %q, %k : [B, H, M, 64] f16, [B, H, N, 64] f16
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %t: [536870912] f32) {
  // expected-error @below {{gives 1 to 2^29 columns}}
  %wide = attn.concat %t, %t : [536870912] f32, [536870912] f32
  attn.return %q : [B, H, M, 64] f16
}
