// RUN: attnc-opt %s %{verify}
// A kernel has one ping-pong, among several warpgroups.

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> grid %n {
    tile.role "r" count 1 warps 4 {
    ^bb0(%me: i32):
      // expected-error @below {{needs a role of several instances}}
      %turns = tile.ping_pong
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> grid %n {
    tile.role "r" count 2 warps 4 {
    ^bb0(%me: i32):
      // expected-error @below {{can be in a kernel only once}}
      %turns = tile.ping_pong
      %again = tile.ping_pong
    }
  }
  attn.return %q : [B, H, M, 64] f16
}
