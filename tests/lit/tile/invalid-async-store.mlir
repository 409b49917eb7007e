// RUN: attnc-opt %s %{verify}
// An asynchronous store goes to a buffer, through a scratch area that holds the tile.

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  %map = tile.tensor_map %q rows 16 : [B, H, M, 64] f16
  tile.kernel <"h100", ""> grid %n {
    %ring = tile.ring depth 2 bytes 8192 banks 1 readers 1
    %staging = tile.scratch bytes 4096 banks 1
    tile.start
    tile.role "r" count 1 warps 4 {
    ^bb0(%me: i32):
      %port = tile.open %ring[%me]
      %slot = tile.await %port
      %b = tile.view %port[%slot] : <64x64xf16>
      %t = tile.read %b : <64x64xf16>
      // expected-error @below {{must store into a tile.buffer}}
      tile.store_async %t, %map[%n, %n, %n, %n] via %staging[%me] : <64x64xf16>
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  %out = tile.buffer : [B, H, M, 64] f16
  %map = tile.tensor_map %out rows 16 : [B, H, M, 64] f16
  tile.kernel <"h100", ""> grid %n {
    %ring = tile.ring depth 2 bytes 8192 banks 1 readers 1
    %staging = tile.scratch bytes 4096 banks 1
    tile.start
    tile.role "r" count 1 warps 4 {
    ^bb0(%me: i32):
      %port = tile.open %ring[%me]
      %slot = tile.await %port
      %b = tile.view %port[%slot] : <64x64xf16>
      %t = tile.read %b : <64x64xf16>
      // expected-error @below {{needs 64 rows, and a tile.scratch with banks of 8192 bytes}}
      tile.store_async %t, %map[%n, %n, %n, %n] via %staging[%me] : <64x64xf16>
    }
  }
  attn.return %q : [B, H, M, 64] f16
}
