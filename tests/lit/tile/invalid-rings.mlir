// RUN: attnc-opt %s %{verify}
// Rings are declared, then started, then opened.

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  // expected-error @below {{needs a tile.start after its rings}}
  tile.kernel <"h100", ""> grid %n {
    %ring = tile.ring depth 2 bytes 8192 banks 1 readers 1
    tile.role "r" count 1 warps 4 {
    ^bb0(%me: i32):
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> grid %n {
    tile.start
    // expected-error @below {{must come before tile.start}}
    %ring = tile.ring depth 2 bytes 8192 banks 1 readers 1
    tile.role "r" count 1 warps 4 {
    ^bb0(%me: i32):
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> grid %n {
    // expected-error @below {{is in lockstep, so its kernel can have only one role}}
    %ring = tile.ring depth 2 bytes 8192 banks 1 readers 1 lockstep
    tile.role "r" count 1 warps 4 {
    ^bb0(%me: i32):
    }
    tile.role "r" count 1 warps 4 {
    ^bb0(%me: i32):
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  %c1 = arith.constant 1 : i32
  tile.kernel <"h100", ""> grid %n {
    %ring = tile.ring depth 2 bytes 8192 banks 1 readers 1
    tile.start
    tile.role "r" count 1 warps 4 {
    ^bb0(%me: i32):
      // expected-error @below {{uses bank 1 of 1}}
      %port = tile.open %ring[%c1]
    }
  }
  attn.return %q : [B, H, M, 64] f16
}
