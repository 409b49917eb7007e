// RUN: attnc-opt %s %{verify}
// What a port may do depends on its ring's kind and size.

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> grid %n {
    %ring = tile.ring depth 2 bytes 8192 banks 1 readers 1
    tile.start
    tile.role "r" count 1 warps 4 {
    ^bb0(%me: i32):
      %port = tile.open %ring[%me]
      %slot = tile.await %port
      // expected-error @below {{can leave copies in flight, or be covered, only in a lockstep ring}}
      %next = tile.await %port leaving 1
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> grid %n {
    %ring = tile.ring depth 2 bytes 8192 banks 1 readers 1
    tile.start
    tile.role "r" count 1 warps 4 {
    ^bb0(%me: i32):
      %port = tile.open %ring[%me]
      %slot = tile.await %port
      // expected-error @below {{sends four integers}}
      tile.post %port[%slot] (%n)
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> grid %n {
    %ring = tile.ring depth 2 bytes 8192 banks 1 readers 1 lockstep
    tile.role "r" count 1 warps 4 {
    ^bb0(%me: i32):
      %port = tile.open %ring[%me]
      %slot = tile.await %port
      // expected-error @below {{can't use a lockstep ring}}
      %item:4 = tile.fetch %port[%slot]
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> grid %n {
    %ring = tile.ring depth 2 bytes 8192 banks 1 readers 1
    tile.start
    tile.role "r" count 1 warps 4 {
    ^bb0(%me: i32):
      %port = tile.open %ring[%me]
      %slot = tile.await %port
      // expected-error @below {{needs 16384 bytes; a slot has 8192}}
      %keys = tile.view %port[%slot] : <128x64xf16>
    }
  }
  attn.return %q : [B, H, M, 64] f16
}
