// RUN: attnc-opt %s %{verify}
// Sums that many work items add to live in buffers, and are read only once they are rounded.

attn.graph @g(%q: [B, H, M, 64] f16) {
  // expected-error @below {{needs a tile.buffer}}
  tile.clear %q : [B, H, M, 64] f16
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16) {
  %largest = tile.buffer : [1] i32
  %sums = tile.buffer : [H] i64
  %out = tile.buffer : [B] f32
  // expected-error @below {{into a buffer of floats of the same sizes}}
  tile.convert %sums to %out under %largest : [1] i32 : [H] i64, [B] f32
  attn.return %out : [B] f32
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16) {
  %sums = tile.buffer : [H] i64
  %out = tile.buffer : [H] f32
  // Integers mean nothing without the largest term, which sets their scale.
  // expected-error @below {{rounds what was added up}}
  tile.convert %sums to %out : [H] i64, [H] f32
  attn.return %out : [H] f32
}
