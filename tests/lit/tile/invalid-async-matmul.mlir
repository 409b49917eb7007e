// RUN: attnc-opt %s %{verify}
// An asynchronous product is started by a warpgroup, and waited for once.

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> grid %n {
    %ring = tile.ring depth 2 bytes 8192 banks 1 readers 1
    tile.start
    tile.role "r" count 1 warps 4 {
    ^bb0(%me: i32):
      %port = tile.open %ring[%me]
      %slot = tile.await %port
      %b = tile.view %port[%slot] : <64x64xf16>
      // expected-error @below {{must be used exactly once, by a wait or a further matmul}}
      %soon = tile.matmul_async %b, %b : !tile.shared<64x64xf16>, <64x64xf16> -> <64x64xf32>
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> grid %n {
    %ring = tile.ring depth 2 bytes 8192 banks 1 readers 1
    tile.start
    tile.role "r" count 1 warps 1 {
    ^bb0(%me: i32):
      %port = tile.open %ring[%me]
      %slot = tile.await %port
      %b = tile.view %port[%slot] : <64x64xf16>
      // expected-error @below {{needs a role of whole warpgroups}}
      %soon = tile.matmul_async %b, %b : !tile.shared<64x64xf16>, <64x64xf16> -> <64x64xf32>
      %p = tile.wait %soon leaving 0 : <64x64xf32>
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

