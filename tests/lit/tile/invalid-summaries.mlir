// RUN: attnc-opt %s %{verify}
// Summaries bound tables of numbers, axis by axis.

attn.graph @g(%q: [B, H, M, 64] f16) {
  // expected-error @below {{a cell size of 1 to 1024 for each axis}}
  %cells = tile.summary %q by [1, 1, 2048, 64] : [B, H, M, 64] f16
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %ids: [B, N] i32) {
  // expected-error @below {{a cell size of 1 to 1024 for each axis}}
  %cells = tile.summary %ids by [64] : [B, N] i32
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %ids: [B, N] i32, %n: i32) {
  %cells = tile.summary %ids by [1, 64] : [B, N] i32
  tile.kernel <"h100", ""> {
    // expected-error @below {{needs a tile.summary, indices for each axis}}
    %low, %high = tile.range %cells[%n] to [%n] : i32, i32
  }
  attn.return %q : [B, H, M, 64] f16
}
