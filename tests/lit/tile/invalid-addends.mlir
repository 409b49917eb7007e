// RUN: attnc-opt %s %{verify}
// The tensor cores read an addend of one row from the slot in which it was tabulated.

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32, %x: f32) {
  tile.kernel <"h100", ""> grid %n {
    %ring = tile.ring depth 1 bytes 8192 banks 1 readers 1
    tile.start
    tile.role "r" count 1 warps 4 {
    ^bb0(%me: i32):
      %port = tile.open %ring[%me]
      %slot = tile.await %port
      %a = tile.view %port[%slot] : !tile.shared<64x64xf16>
      %row = tile.fill %x : !tile.tile<1x64xf32>
      // expected-error @below {{adds one row only straight from a tile.row}}
      %soon = tile.matmul_async %a, %a plus %row : !tile.tile<1x64xf32>
          : !tile.shared<64x64xf16>, <64x64xf16> -> <64x64xf32>
      %sum = tile.wait %soon leaving 0 : <64x64xf32>
    }
  }
  attn.return %q : [B, H, M, 64] f16
}

// -----

attn.graph @g(%q: [B, H, M, 64] f16, %n: i32) {
  tile.kernel <"h100", ""> grid %n {
    %ring = tile.ring depth 1 bytes 8192 banks 1 readers 1
    tile.start
    tile.role "r" count 1 warps 4 {
    ^bb0(%me: i32):
      %port = tile.open %ring[%me]
      %slot = tile.await %port
      %a = tile.view %port[%slot] : !tile.shared<64x64xf16>
      // expected-error @below {{is in a ring of addends, whose slots hold two rows}}
      %row = tile.row %port[%slot] index 2 : !tile.tile<1x64xf32>
      %soon = tile.matmul_async %a, %a plus %row : !tile.tile<1x64xf32>
          : !tile.shared<64x64xf16>, <64x64xf16> -> <64x64xf32>
      %sum = tile.wait %soon leaving 0 : <64x64xf32>
    }
  }
  attn.return %q : [B, H, M, 64] f16
}
